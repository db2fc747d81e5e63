"""The first rows of `benchmarks.accelerator`: is a sixteenth of the cache smaller and faster?

Each row times `generate`'s decode loop from a filled cache, so prefill is in neither the time nor
the peak. A process's peak memory cannot be reset, so each row has a process of its own.
"""

import functools
import logging.handlers
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kvlab
from benchmarks.common.decoder_state import PROMPT_TOKENS, Decoding
from benchmarks.common.jobs import RESTART, Job
from benchmarks.common.results import Results
from benchmarks.common.timing import device_profile, time_interleaved
from benchmarks.kernels.summary import FULL_CACHE
from kvlab.configs.config import Config
from kvlab.eval.frontier.solving import peak_bytes, with_largest_budget
from kvlab.kernels_pallas import verdicts
from kvlab.kernels_pallas.blocks import on_chip_advice
from kvlab.kernels_pallas.target import is_interpreting
from kvlab.model.building import abstract_model, for_inference
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of, device_memory
from kvlab.retention import Policy
from kvlab.retention.policies.scorer import Scorer, save_scorer

EQUAL_BATCH = "Learned and int8 at a sixteenth, equal batch"
LARGEST_BATCH = "Learned and int8 at a sixteenth, largest batch"
CONTEXT, RATIO, ROUNDS, STEPS = 32768, 16, 5, 16
# Layers, width, MLP width, heads and head size of Llama 3.1 8B, and of Llama 3.2 3B and 1B.
LLAMAS = {
    "8B": (32, 4096, 14336, 32, 128),
    "3B": (28, 3072, 8192, 24, 128),
    "1B": (16, 2048, 8192, 32, 64),
}
_KV_HEADS, _SCORER_WIDTH = 8, 64


def jobs(shrink: int, results: Results) -> dict[str, Job]:
    measures = {
        name: functools.partial(measure, name, shrink, results)
        for name in (FULL_CACHE, EQUAL_BATCH, LARGEST_BATCH)
    }
    return {name: functools.partial(functools.partial, x) for name, x in measures.items()}


def llama(size: str, shrink: int, **changes: Any) -> Config:
    """Returns a config with a Llama's sizes, divided by `shrink` but for the heads'."""
    layers, width, mlp_width, heads, head_dim = LLAMAS[size]
    sizes = {"num_layers": layers, "width": width, "mlp_width": mlp_width, "vocab_size": 128_256}
    shapes: dict[str, Any] = {name: max(x // shrink, 2) for name, x in sizes.items()}
    shapes |= {"num_heads": heads, "head_dim": head_dim, "gqa": {"num_kv_heads": _KV_HEADS}}
    return kvlab.preset(
        "tiny", attention="gqa", mlp="swiglu", match_params=False, **shapes | changes
    )


def largest_llama(memory: float) -> str:
    """Returns the largest size whose weights leave two thirds of the memory for caches."""
    fitting = (x for x in LLAMAS if bytes_of(_weight_shapes(llama(x, 1))) <= memory / 3)
    return next(fitting, "1B")


def with_random_weights(config: Config) -> Decoder:
    """Makes each matrix in the model's own dtype, as a float32 copy of all might not fit."""

    def random(x: Any) -> jax.Array:
        if x.ndim == 1:
            return jnp.ones(x.shape, x.dtype)
        return 0.02 * jax.random.normal(jax.random.key(next(seeds)), x.shape, x.dtype)

    seeds = iter(range(1 << 20))
    return jax.tree.map(random, _weight_shapes(config))


def _weight_shapes(config: Config) -> Decoder:
    return jax.eval_shape(for_inference, abstract_model(config))


def random_scorer(model: Decoder) -> Scorer:
    """Returns a scorer of `train-policy`'s size, whose heads have unequal shares."""
    random, layers = np.random.default_rng(0), len(model.blocks)

    def normal(*shape: int) -> Any:
        return random.normal(size=(layers, *shape), scale=0.1).astype(np.float32)

    return Scorer(
        hidden_weight=normal(model.config.width + 2 * _KV_HEADS, _SCORER_WIDTH),
        hidden_bias=normal(_SCORER_WIDTH),
        output_weight=normal(_SCORER_WIDTH, _KV_HEADS, 2),
        output_bias=normal(_KV_HEADS, 2),
        decay=1 + normal(_KV_HEADS),
        shares=2 ** (7 * normal(_KV_HEADS)),
        layers=tuple(range(layers)),
        model=model.fingerprint(),
    )


def measure(name: str, shrink: int, results: Results) -> dict[str, Any]:
    """Measures one row. If its batch does not fit, a new process tries a smaller one."""
    size = largest_llama(device_memory(None)) if shrink == 1 else "1B"
    model, context = with_random_weights(llama(size, shrink)), max(CONTEXT // shrink, 512)
    full_dtype = None if model.dtype == "bfloat16" else "bfloat16"
    full_bytes = peak_bytes(model, None, full_dtype, context)
    # A rehearsal pretends that the device holds the weights and only a few full caches.
    free = 0.95 * device_memory(None) - bytes_of(model) if shrink == 1 else 2.5 * full_bytes
    with tempfile.TemporaryDirectory() as folder:
        policy: Policy | None = None
        dtype = full_dtype
        if name != FULL_CACHE:
            save_scorer(random_scorer(model), Path(folder))
            policy, dtype = kvlab.Learned(budget=context, predictor=folder), "int8"
            policy = with_largest_budget(
                model, policy, dtype, context, PROMPT_TOKENS, full_bytes / RATIO
            )
        row_bytes = peak_bytes(model, policy, dtype, context, PROMPT_TOKENS)
        # A step also holds a few float32 arrays of attention logits and of the vocabulary's.
        slots = 2 * policy.budget if policy else context  # of the longest head, roughly
        scratch = 16 * (model.config.num_heads * slots + model.config.vocab_size) // shrink
        too_large = results.rows.get("too large", {})
        batch = int(0.85 * too_large[name] if name in too_large else free / (row_bytes + scratch))
        if name == EQUAL_BATCH:
            batch = results.rows.get(FULL_CACHE, {}).get("batch", int(free / full_bytes))
        try:
            row = _timed_steps(model, max(batch, 1), context, policy, dtype)
        except RuntimeError as error:
            is_full = "RESOURCE_EXHAUSTED" in str(error) and not on_chip_advice(error)
            if not is_full or batch <= 1 or name == EQUAL_BATCH:
                raise
            results.put("too large", too_large | {name: batch})
            raise SystemExit(RESTART) from error
    described = {"model": f"Llama {size}'s shapes in {model.dtype}", "context": context}
    described |= {"weight_bytes": bytes_of(model), "budget": policy and policy.budget}
    return described | {"bytes_per_sequence": row_bytes} | row


def _timed_steps(
    model: Decoder, batch: int, context: int, policy: Any, cache_dtype: str | None
) -> dict[str, Any]:
    warnings, checked = logging.handlers.BufferingHandler(100), verdicts.stored()
    logging.getLogger("kvlab").addHandler(warnings)  # such as a kernel's fallback to XLA
    steps = 1 if is_interpreting() else STEPS
    started = time.perf_counter()
    run = Decoding(model, batch, context, steps, ROUNDS + 2, policy, cache_dtype)
    setup_seconds = time.perf_counter() - started
    seconds = time_interleaved({"steps": run}, ROUNDS, 0)["steps"] / steps
    if memory := jax.local_devices()[0].memory_stats():  # a TPU reserves programs' scratch apart
        peak = memory["peak_bytes_in_use"] + memory.get("peak_bytes_reserved", 0)
    else:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    kernels = device_profile(run, calls=1) if jax.default_backend() == "gpu" else {}
    return {
        "batch": batch,
        "tokens_per_s": batch / seconds,
        "cache_bytes": run.cache.nbytes,
        "peak_bytes": peak,
        "peak_of": "Peak device memory" if memory else "Peak of the process",
        "setup_seconds": setup_seconds,  # compiling, checking the kernels and filling the cache
        "kernels": {name: x / steps for name, x in kernels.items()},
        "check_seconds": sum(x.seconds for x in verdicts.stored() if x not in checked),
        "warnings": [x.getMessage() for x in warnings.buffer],
    }
