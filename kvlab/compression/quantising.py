"""`quantise`: rounds a model's weights to int4, calibrated on text that it samples itself."""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from kvlab.attention import Context
from kvlab.checkpoints.models import check_can_save, load, save
from kvlab.checkpoints.placing import Placer
from kvlab.checkpoints.sources import source_of
from kvlab.compression.gptq import calibrated
from kvlab.configs.fields import check_count, check_seed
from kvlab.errors import KvlabError
from kvlab.inference.self_sampling import sample_passages
from kvlab.io import files
from kvlab.kernels_pallas.products import dot_tn
from kvlab.layers.linear import Linear
from kvlab.layers.packed import Packed
from kvlab.layers.rounding import rounded, rounded_shapes
from kvlab.model.building import abstract_model, for_inference
from kvlab.model.decoder import Decoder
from kvlab.model.losses import divergences
from kvlab.model.memory import bytes_of
from kvlab.model.split import FlatModule, split
from kvlab.model.weight_dtypes import quantised_dtypes
from kvlab.model.weights import named_weights, with_weights
from kvlab.parallel.mesh import mesh_of
from kvlab.report import display
from kvlab.report.progress import progress_bar

Hidden = Float[Array, "batch time width"]
_PASSAGE, _PASSAGES_AT_ONCE = 256, 8


@dataclass(frozen=True)
class Quantisation(display.Shown):
    """The result of `quantise`: the model, its size, and how far it is from the original."""

    weight_dtype: str
    weight_bytes: int
    kl: float  # nats per token from the int8 model, on samples that were held out
    calibration_tokens: int
    out: Path | None
    model: Decoder = field(repr=False)


def quantise(
    model: Decoder | str | Path,
    out: str | Path | None = None,
    *,
    calibration_tokens: int = 16_384,
    seed: int = 0,
    progress: bool = True,
    **loading: Any,
) -> Quantisation:
    """Rounds the weights to int4 with less loss than `load(weight_dtype="int4")`, in equal bytes.

    It runs on one device, which must hold the model in int8, and room to factorise.

    Routed experts are rounded without calibration. An interrupted run starts again.

    Args:
        model: A model in full precision or int8, or whatever `load` takes. It is left unchanged.
        out: A new folder to save the result in. None saves nothing.
        calibration_tokens: How many tokens the model samples, to fit the rounding to.
        loading: Arguments of `load`, such as `dtype`. Only a model that this function loads is
            freed as it is rounded.
        seed: Seeds that sampling.
        progress: As for `fit`.
    """
    check_seed(seed)
    check_count("calibration_tokens", calibration_tokens)
    if out is not None:
        check_can_save(out := files.as_path(out))
    if not isinstance(model, Decoder):
        model = load(model, weight_dtype="int8", **loading)
    elif loading:
        raise KvlabError(f"The model is already loaded. Give `{min(loading)}` to kvlab.load.")
    model = _in_int8(model)
    length = min(_PASSAGE, model.config.usable_context)
    batches = -(-calibration_tokens // (length * _PASSAGES_AT_ONCE)) + 1
    tokens = sample_passages(
        model, batches * _PASSAGES_AT_ONCE, length, seed=seed, progress=progress
    )
    # Neighbours are of one kind, so every batch takes some from all over. The last is held out.
    tokens = tokens.reshape(_PASSAGES_AT_ONCE, batches, length).swapaxes(0, 1)
    ones = jnp.ones(tokens.shape[1:], jnp.int32)
    context = Context(ones.cumsum(axis=1) - 1, ones)
    *hidden, original = (model.embed(jnp.asarray(x), context) for x in tokens)
    changed, dtypes = original, quantised_dtypes(model, "int4")
    with progress_bar("Quantising", len(model.blocks), progress) as show:
        for index in range(len(model.blocks)):
            prefix, layer = f"blocks.{index}.", split(model).layers[index]
            names = [name.removeprefix(prefix) for name, x in dtypes.items() if x == "int4"]
            weights, sums = _to_round(model.blocks[index], names), dict[str, Array]()
            for number, x in enumerate(hidden):
                hidden[number], found = layer.run(_with_moments, tuple(weights), x, context)
                sums = {name: sums.get(name, 0) + y for name, y in found.items()}
            new = {prefix + name: _in_int4(x, sums.get(name)) for name, x in weights.items()}
            model = with_weights(model, new)
            original = layer.run(_with_moments, (), original, context)[0]
            changed = split(model).layers[index].run(_with_moments, (), changed, context)[0]
            show(index + 1)
    assert model.rounding is not None
    model.rounding = replace(
        model.rounding, dtype="int4", calibration=files.digest(tokens.tolist())
    )
    kl = divergences(model, model.final_norm(changed), model.final_norm(original)).mean()
    if out is not None:
        save(model, out)
    return Quantisation("int4", bytes_of(model), float(kl), tokens[:-1].size, out, model)


def _in_int8(model: Decoder) -> Decoder:
    model.require_resident()
    if mesh_of(model) is not None:
        raise KvlabError("quantise runs on one device. Load the model without a mesh.")
    if model.weight_dtype == "int8" and model.base is None:
        return model
    model.require_plain_weights("quantise")
    shapes = jax.eval_shape(for_inference, abstract_model(model.config, model.tokenizer))
    placer = Placer(shapes, None, "int8")
    for name, x in named_weights(model).items():
        placer.add(name, np.asarray(x))
    rounded_model = placer.filled()
    assert rounded_model.rounding is not None
    rounded_model.rounding = replace(rounded_model.rounding, source=source_of(model))
    return rounded_model


def _to_round(block: Any, names: list[str]) -> dict[str, Packed]:
    """Returns the block's weights that have 8 bits, and whose shapes allow 4."""
    weights = named_weights(block)
    return {
        name: x
        for name in names
        if isinstance(x := weights.get(name), Packed)
        and not x.has_4_bits
        and rounded_shapes(x.shape, "int4").has_4_bits
    }


def _in_int4(weight: Packed, moments: Array | None) -> Packed:
    if moments is not None:
        return calibrated(weight[...], moments)
    return jax.device_put(rounded(np.asarray(weight[...]), "int4"))  # as routed experts are


@functools.partial(jax.jit, static_argnums=1)
def _with_moments(
    layer: FlatModule, kernels: tuple[str, ...], x: Hidden, context: Context
) -> tuple[Hidden, dict[str, Array]]:
    """Returns a block's output, and the second moments of the inputs of these linear layers."""
    block, moments = layer.module, {}

    def record(name: str, inputs: Array) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1])
        moments[name] = dot_tn(rows, rows)

    for path, module in nnx.iter_modules(block):
        name = ".".join([*map(str, path), "kernel"])
        if isinstance(module, Linear) and name in kernels:
            module.on_inputs = functools.partial(record, name)
    return block(x, context)[0], moments
