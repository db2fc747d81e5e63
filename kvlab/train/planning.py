"""`plan`, and its training half, which compiles a step for a TPU pod that need not be attached."""

import functools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from kvlab.checkpoints.models import load_description
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.data.corpus import Batch
from kvlab.errors import KvlabError, advice, require_extra
from kvlab.inference.footprint import Workload
from kvlab.inference.planning import plan_decoding
from kvlab.kernels_pallas.backend import for_installed_libtpu
from kvlab.kernels_pallas.blocks import on_chip_advice
from kvlab.model.building import abstract_model, enable_compilation_cache
from kvlab.model.decoder import Decoder
from kvlab.model.mesh import check_batch, mesh_for
from kvlab.model.size import model_size, training_flops
from kvlab.parallel import sharding
from kvlab.parallel.chips import USABLE_GIB
from kvlab.parallel.mesh import make_mesh
from kvlab.report import display
from kvlab.retention import Policy
from kvlab.train.optimizer import init_optimizer
from kvlab.train.step import train_step
from kvlab.train.tasks.language_model import next_token_loss, scanned
from kvlab.train.tasks.memory import activation_remedies

# libtpu would otherwise ask a cloud metadata server what it is running on.
_COMPILE_ONLY = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_NEW_TOKENS = 128
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Plan(display.Shown):
    """The result of `plan`: a training job's memory per device and FLOPs per step."""

    topology: str
    devices: int
    mesh: dict[str, int]
    microbatches: int
    params: int
    fits: bool
    bytes_per_device: int  # as the compiler reports: weights, optimiser, temporaries and code
    memory_per_device: int  # available to the job
    flops_per_step: float  # by formula, without recomputation
    cache_bytes_per_sequence: int  # for decoding `context` tokens
    pallas_kernels: int  # the number of distinct Pallas kernels in the step
    cache_dtype: str | None = None  # of `cache_bytes_per_sequence`; None: the model's own
    advice: str = field(default="", repr=False)  # what needs less memory, if the job does not fit


def plan(
    config: Config | Decoder | str | Path,
    topology: str | None = None,
    *,
    device: str | None = None,
    context: int | None = None,
    max_new_tokens: int | None = None,
    weight_dtype: str | None = None,
    policy: Policy | None = None,
    prefill_chunk: int | None = None,
    expert_slots: int | None = None,
    attention: str | None = None,
    batch_size: int | None = None,
    dtype: str | None = None,
    cache_dtype: str | None = None,
    settings: Mapping[str, Any] | None = None,
    mesh: Mapping[str, int] | str | None = None,
) -> Any:
    """Reports whether decoding fits a `device`, or training a `topology`. It reads no weights.

    Decoding is counted by arithmetic, and gives a `DecodingPlan`. For training the step is compiled
    and not run, on any Linux machine with libtpu, which gives a `Plan`.

    A T4 and a V100 compute in float32, which doubles the cache and the activations. A GPU's size is
    an estimate, and a policy's predictor is left out. The arithmetic has been compared with the GPU
    compiler only.

    Args:
        config: A config, a preset's name, a YAML file, or a model or its name or folder.
        topology: Such as "v5e:16x16", "v6e:4x4", "v5p:4x4x4" or "tpu7x:4x4x4".
        device: Such as "T4", "L4", "A100", "H100", "v5e" or "v6e", or free memory such as "24GB".
        context: The tokens in each prompt. By default, as many as the model is made for.
        max_new_tokens, policy, prefill_chunk, expert_slots: As for `generate`.
        weight_dtype: As for `load`.
        attention, batch_size, dtype, settings, mesh: As for `fit`. Decoding's default batch is 1.
        cache_dtype: Counts a quantised KV cache. Training keeps no cache, so nothing else changes.
    """
    if (topology is None) == (device is None):
        raise KvlabError("Give a --device such as T4 for decoding, or a --topology for training.")
    named = {"attention": attention, "dtype": dtype, "train.batch_size": topology and batch_size}
    model = load_description(config, as_loaded=device is not None)
    config = io.resolve(model.config, io.combine(settings, named))
    decoding = {"context": context, "new_tokens": max_new_tokens, "policy": policy}
    decoding |= {"prefill_chunk": prefill_chunk, "expert_slots": expert_slots}
    if topology is not None:
        if given := io.given(decoding | {"weight_dtype": weight_dtype}):
            flag = min(given).replace("new_", "max_new_").replace("_", "-")
            raise KvlabError(f"--{flag} is for decoding. Leave it out, or give a --device.")
        return _plan_training(config, topology, cache_dtype, mesh)
    if mesh is not None:
        raise KvlabError("Decoding is planned for one device. Leave out --mesh.")
    work = Workload(1, config.position_limit, _NEW_TOKENS, cache_dtype=cache_dtype)
    work = replace(work, **io.given(decoding | {"batch": batch_size}))
    return plan_decoding(model._replace(config=config), str(device), work, weight_dtype)


def _plan_training(config: Config, topology: str, cache_dtype: str | None, mesh: Any) -> Plan:
    config = io.resolve(config, {"dtype": config.dtype.replace("auto", "bfloat16")})
    filled = replace(config, window_size=min(config.window_size, config.context))
    size = model_size(filled, cache_dtype=cache_dtype)
    devices = _devices(topology)
    pod = mesh_for(config, mesh or "auto", devices) or make_mesh({}, devices)
    check_batch(config.train.batch_size, config.context, pod)
    model = abstract_model(config)
    enable_compilation_cache()
    with jax.sharding.use_abstract_mesh(pod.abstract_mesh):
        inputs = step_inputs(model, pod)
        with for_installed_libtpu():
            lowered = train_step.lower(next_token_loss, config.train, *inputs, 0)
        compiled, needed = _memory(lowered)
    available = int(USABLE_GIB[devices[0].device_kind] * _UNITS["G"])
    fits = compiled and needed <= available
    state = jax.tree.leaves(inputs[:2])  # if that alone is too large, activations do not matter
    state_bytes = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in state)
    remedies = activation_remedies(config.train, pod) if state_bytes < available else []
    remedies += [*_larger_pod(config, pod), "choose a smaller model"]
    return Plan(
        topology=topology,
        devices=len(devices),
        mesh=dict(pod.shape),
        microbatches=config.train.microbatches(sharding.batch_shards(pod)),
        params=size.params,
        fits=fits,
        bytes_per_device=needed,
        memory_per_device=available,
        flops_per_step=training_flops(model) * config.train.batch_size * config.context,
        cache_bytes_per_sequence=size.cache_bytes_per_token * config.context + size.state_bytes,
        pallas_kernels=lowered.as_text().count("@tpu_custom_call"),
        cache_dtype=cache_dtype,
        advice="" if fits else advice(*remedies),
    )


def _larger_pod(config: Config, pod: Any) -> list[str]:
    """Advises a mesh of twice the devices that divides the model further, if there is one.

    More chips alone may not help: they can go to data parallelism, which copies the model.
    """
    rows = config.train.batch_size // sharding.batch_shards(pod)
    sizes = {axis: size for axis, size in pod.shape.items() if size > 1}
    divisible = {
        "fsdp": config.width if rows % 2 == 0 else 1,  # it splits the batch too
        "tensor": config.num_heads,
    }
    for axis, total in divisible.items():
        if total % (doubled := 2 * sizes.get(axis, 1)) == 0:
            mesh = ",".join(f"{x}={size}" for x, size in (sizes | {axis: doubled}).items())
            return [f"use a --topology of twice the chips with --mesh {mesh}"]
    return []


def _devices(topology: str) -> list[Any]:
    from jax.experimental import topologies

    examples = "Name one such as v5e:16x16, v6e:4x4, v5p:4x4x4, v4:2x2x4 or tpu7x:4x4x4."
    if not re.fullmatch(r"(v5e|v6e):\d+x\d+|(v4|v5p|tpu7x):\d+x\d+x\d+", str(topology)):
        raise KvlabError(f"Unknown topology {topology!r}. {examples}")
    require_extra("libtpu", "tpu")
    try:
        with mock.patch.dict(os.environ, _COMPILE_ONLY):
            return list(topologies.get_topology_desc(topology, "tpu").devices)
    except (RuntimeError, ValueError) as error:
        raise KvlabError(f"libtpu has no {topology} ({error!s:.200}). {examples}") from error


def step_inputs(model: Any, mesh: Any) -> tuple[Any, ...]:
    """Returns an abstract model, optimiser state and batch, as the training step gets them."""
    config, model = model.config, scanned(model) or model
    state = (model, jax.eval_shape(functools.partial(init_optimizer, config.train), model))
    state = jax.tree.map(
        lambda x, placed: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed),
        state,
        sharding.weight_shardings(state, mesh),
    )
    shape = (config.train.batch_size, config.context)
    ids, scored = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.sharding_of(shape, "batch", mesh))
        for dtype in ("int32", "bool")
    )
    return *state, Batch(ids, ids, ids, scored)


def _memory(lowered: Any) -> tuple[bool, int]:
    """Returns whether the step compiled, and the bytes that it needs per device.

    If the step does not fit, the bytes are parsed from the compiler's error.
    """
    try:
        memory = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if remedy := on_chip_advice(error):
            raise KvlabError(f"{str(error).splitlines()[0]} {remedy}") from error
        stated = re.search(r"(Used |temporaries \()([\d.]+)([KMGT])", str(error))
        if not (stated and "hbm" in str(error).lower()):
            raise
        return False, int(float(stated[2]) * _UNITS[stated[3]])  # either counts the arguments too
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return True, kept + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
