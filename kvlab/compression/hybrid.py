"""Converts a model to a hybrid: linear attention, but for the softmax layers that matter most.

Each linear layer starts from its softmax layer's queries, keys and values, as in RADLADS (arXiv
2505.03005), with an output projection fitted by least squares. Layers are then ranked by swapping
in one at a time, as in HALO (arXiv 2601.22156).
"""

import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from kvlab.attention import Context
from kvlab.attention.base import VARIANTS
from kvlab.compression.source import LayerWeights, assemble, filled, grouped_layers
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.data.corpus import Batch
from kvlab.errors import KvlabError
from kvlab.io.array_files import Arrays
from kvlab.kernels_pallas.products import einsum
from kvlab.model.block import Block
from kvlab.model.building import abstract_model
from kvlab.model.decoder import Decoder
from kvlab.model.losses import divergences
from kvlab.model.packing import default_positions
from kvlab.model.size import pinned_mlp_widths
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import follows_mesh
from kvlab.report.progress import progress_bar

LINEAR_VARIANTS = {"hybrid": "gdn", "hybrid-kda": "kda"}
_RIDGE = 1e-2
_OPEN_GATE = 1.28  # SiLU gives 1 here


def layers_kept(model: Decoder, ratio: float) -> int:
    """Returns how many softmax layers fit in `ratio` of the cache."""
    count = model.config.num_layers
    if len(grouped_layers(model)) < count or model.config.windowed_layers:
        raise KvlabError(
            "This model has linear attention or sliding windows already, so it cannot become a "
            "hybrid. Choose another --method."
        )
    if not (isinstance(ratio, Real) and 1 <= ratio * count + 1e-6 < count):
        example = f"Choose another --cache-ratio, such as {0.25 if count > 3 else 0.5}."
        raise KvlabError(
            f"A hybrid keeps from 1 to {count - 1} of this model's {count} layers, which a cache "
            f"ratio of {ratio!r} does not. {example if count > 1 else 'Choose another --method.'}"
        )
    return math.floor(ratio * count + 1e-6)


def to_hybrid(
    model: Decoder,
    variant: str,
    kept: int,
    batches: Iterable[Batch],
    align: Callable[[Decoder], Decoder] | None = None,
    progress: bool = False,
) -> Decoder:
    """Returns the hybrid with `kept` softmax layers.

    Args:
        batches: All the calibration text.
        align: Trains a model's linear layers to give the outputs of the softmax ones.
    """
    batches = list(batches)
    linear = _with_fitted_outputs(_copied(model, variant, batches[0]), model, batches, progress)
    linear = align(linear) if align else linear
    probe, layers = _half_repeated(batches[0]), range(model.config.num_layers)
    original, costs = _swapped_hidden(model, linear, probe, -1), []
    with progress_bar("Ranking the layers", len(layers), progress) as show:
        for index in layers:
            hidden = _swapped_hidden(model, linear, probe, index)
            costs.append(float(fetch(_mean_kl(model, hidden, original))))
            show(index + 1)
    softmax = sorted(layers, key=lambda i: -costs[i])[:kept]
    variants = [model.config.layer_variants[i] if i in softmax else variant for i in layers]
    stays = tuple(f"blocks.{i}." for i in softmax)
    arrays = {name: x for name, x in named_arrays(model).items() if name.startswith(stays)}
    shapes = abstract_model(_config(model, variants), model.tokenizer)
    return with_arrays(shapes, named_arrays(linear) | arrays)


def _config(model: Decoder, variants: list[str]) -> Config:
    config = model.config
    sizes = dict.fromkeys(["delta.num_key_heads", "delta.num_value_heads"], config.num_heads)
    sizes |= dict.fromkeys(["delta.key_dim", "delta.value_dim"], config.head_dim)
    return io.resolve(config, {"attention": variants} | sizes | pinned_mlp_widths(config))


def _copied(model: Decoder, variant: str, batch: Batch) -> Decoder:
    """Returns the model with only linear layers, whose convolutions and gates change nothing."""
    config, layers = _config(model, [variant]), {}
    constants = jax.tree.map(fetch, _constant_directions(model, batch))
    for index, softmax in grouped_layers(model).items():
        fresh = VARIANTS[variant](config.layer(index, "float32"), nnx.Rngs(index))
        arrays = {name: np.array(x) for name, x in named_arrays(fresh).items()}
        layers[index] = arrays | _copied_arrays(
            LayerWeights.read(softmax), arrays, constants[index]
        )
    return assemble(model, config, layers)


def _copied_arrays(layer: LayerWeights, fresh: Arrays, constant: np.ndarray) -> Arrays:
    """Returns a linear layer's starting weights. `constant` @ input is about 1, and adds biases."""
    heads = (np.broadcast_to(x[:, None], layer.query.shape) for x in (layer.key, layer.value))
    affine = np.stack([layer.query, *heads]).reshape(-1, layer.query.shape[-1]).T
    taps = np.zeros_like(fresh["convolution.taps"])
    taps[-1] = 1
    arrays = {"qkv.kernel": affine[:-1] + np.outer(constant, affine[-1]), "convolution.taps": taps}
    for name in {"gate.kernel", "gate_up.kernel", "beta.kernel"} & fresh.keys():
        arrays[name] = 0.1 * fresh[name]  # not zero, since steps are relative to an array's size
    if "gate.kernel" in arrays:
        arrays["gate.kernel"] = arrays["gate.kernel"] + _OPEN_GATE * constant[:, None]
    return arrays


def attention_pairs(model: Decoder, batch: Batch) -> Iterator[tuple[Array, Array, Context]]:
    """Yields each attention layer's input and output in `model`, which are 0 for padding."""
    ids = batch.segment_ids
    context = Context(default_positions(ids, jnp.zeros(len(ids), jnp.int32)), ids)
    taps = model.hidden_states(batch.tokens, ids, taps=["inputs"], padding_is_last=True).taps
    for block, x in zip(model.blocks, taps["inputs"].values(), strict=True):
        out, real = block.attention(x, context)[0], ids[..., None] != 0
        yield jnp.where(real, x, 0), jnp.where(real, out, 0), context


@jax.jit
@follows_mesh
def _constant_directions(model: Decoder, batch: Batch) -> list[Array]:
    real = batch.segment_ids[..., None] != 0
    return [_solved(*_moments(x, real))[:, 0] for x, _, _ in attention_pairs(model, batch)]


def _moments(features: Array, targets: Array) -> tuple[Array, ...]:
    return tuple(einsum("bti,btj->ij", features, y, jnp.float32) for y in (features, targets))


@jax.jit
def _solved(gram: Array, cross: Array) -> Array:
    """Returns the ridge regression's weights."""
    ridge = _RIDGE * jnp.diag(gram) + 1e-6 * jnp.trace(gram) / len(gram) + 1e-30
    return jnp.linalg.solve(gram + jnp.diag(ridge), cross)


def _with_fitted_outputs(
    linear: Decoder, model: Decoder, batches: list[Batch], progress: bool
) -> Decoder:
    sums: Any = None
    with progress_bar("Fitting linear layers", len(batches), progress) as show:
        for done, batch in enumerate(batches, start=1):
            more = jax.block_until_ready(_output_moments(linear, model, batch))
            sums = more if sums is None else jax.tree.map(jnp.add, sums, more)
            show(done)
    kernels = {index: {"output.kernel": fetch(_solved(*x))} for index, x in enumerate(sums)}
    return filled(linear, linear, kernels)


@jax.jit
@follows_mesh
def _output_moments(linear: Any, model: Decoder, batch: Batch) -> list[tuple[Array, ...]]:
    pairs = zip(linear.blocks, attention_pairs(model, batch), strict=True)
    return [_moments(y.attention.gated_heads(x, context)[0], out) for y, (x, out, context) in pairs]


@jax.jit
def _half_repeated(batch: Batch) -> Batch:
    """Makes each row's second half a copy of its first, so that recall counts in the ranking."""
    time = batch.tokens.shape[1]
    tokens = batch.tokens[:, np.arange(time) % -(-time // 2)]
    return batch._replace(tokens=tokens, segment_ids=jnp.ones_like(batch.segment_ids))


@jax.jit
@follows_mesh
def _swapped_hidden(model: Decoder, linear: Decoder, batch: Batch, swapped: Array) -> Array:
    """Returns the hidden states with one layer from `linear`. One program serves every layer."""

    def run_block(block: Block, x: Array, context: Context, cache: None) -> Any:
        index = block.attention.config.index
        other = linear.blocks[index]
        return jax.lax.cond(index == swapped, lambda: other(x, context), lambda: block(x, context))

    return model.hidden_states(batch.tokens, run_block=run_block).hidden


@jax.jit
def _mean_kl(model: Decoder, hidden: Array, original: Array) -> Array:
    return divergences(model, hidden, original).mean()
