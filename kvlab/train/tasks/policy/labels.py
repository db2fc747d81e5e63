"""The learned policy's labels: how much each cached token adds to later tokens' residual streams.

Through head h, token i adds to the token j that queries it a vector of relative squared size

    (attention weight)^2 * |N_j W_o,h (g_j,h * v_i)|^2 / |residual stream at j|^2.

g_j is the output gate, if there is one. N_j is the residual scale, times any norm after attention
with the divisor that it has at j, so these vectors sum to what the block adds, apart from biases.
Without g and N it is the square of KVzip+'s score (Jegou and Jeblick, arXiv 2601.07891). It has the
same meaning in every layer and head, so one threshold can divide a budget among them.

Without the recall labels, the policy loses repeated structure, such as a list's layout. Weighting
each head by the loss's gradient gave no better shares.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from kvlab.attention import Context, SoftmaxAttention
from kvlab.errors import KvlabError
from kvlab.io.array_files import first_not_finite
from kvlab.kernels_pallas.online_softmax import softmax_with_sinks
from kvlab.kernels_pallas.padding import pad_to
from kvlab.kernels_pallas.products import einsum
from kvlab.layers.norms import LayerNorm
from kvlab.model.block import Block
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.parallel.sharding import follows_mesh
from kvlab.retention.base import evicting_layers
from kvlab.retention.policies.scorer import features
from kvlab.train.tasks.policy.rows import NEAREST_PIECE, QuotingRow, RowShape

UNKNOWN = -1.0  # the label of a token that no query of the kind follows
_QUERY_CHUNKS = 4  # each skips the keys after it, which causal attention would mask


class LayerTerms(NamedTuple):
    """What one layer's labels are computed from."""

    queries: Float[Array, "time head key"]  # scaled
    unrotated: Float[Array, "time head key"]
    keys: Float[Array, "time key_head key"]
    values: Float[Array, "head time value"]
    gram: Float[Array, "head value value"]  # of W_o,h and the part of N that all queries share
    gates: Float[Array, "time head value"] | None
    residuals: Float[Array, " time"]  # |residual stream|^2, over the square of the rest of N
    sinks: Float[Array, "head 1 1"] | None


def differ_from_older_runs(model: Decoder) -> bool:
    """Returns whether this model's labels differ from the plain KVzip+ score of older runs."""
    is_gated = any(x.gate is not None for x in evicting_layers(model).values())
    return is_gated or model.config.post_norms or model.config.residual_scale != 1


def distance_bins(pieces: int) -> list[range]:
    """Returns ranges of distance from a token to its query, in pieces, each twice the last."""
    starts = [NEAREST_PIECE << n for n in range(pieces.bit_length())]
    return [range(start, min(2 * start, pieces)) for start in starts if start < pieces]


def bin_ages(shape: RowShape) -> np.ndarray:
    """Returns the typical age in tokens of each of `distance_bins`: its geometric mean."""
    bins = distance_bins(shape.length // shape.piece)
    return shape.piece * np.exp([np.log(x).mean() for x in bins], dtype=np.float32)


def label(model: Decoder, row: QuotingRow) -> dict[str, np.ndarray]:
    """Returns each token's features and labels, in every softmax layer and group of heads.

    features [time, layer, feature]: what the scorer reads
    use [time, layer, group, bin]: the mean contribution to new text, by `distance_bins`
    recall [time, layer, group]: the largest contribution to a quotation, if the token is quoted
    """
    layers, pieces = evicting_layers(model).values(), len(row.sources)
    found_features, attention = forward(model, row.tokens[None])
    max_groups = max(layer.independent_groups for layer in layers)
    distance = np.arange(pieces)[:, None] - np.arange(pieces)
    is_quote = row.sources[:, None] >= 0
    in_bin = np.stack([np.isin(distance, x) & ~is_quote for x in distance_bins(pieces)], axis=-1)
    recalls = is_quote & (distance >= NEAREST_PIECE)
    found = [
        jax.tree.map(hosts.fetch, _labels(x, in_bin, recalls, layer.independent_groups, max_groups))
        for layer, x in zip(layers, attention, strict=True)
    ]
    use, recall = (np.stack(x, axis=1) for x in zip(*found, strict=True))
    # The model needs a quotation's first tokens to find its source, so it does not copy those.
    piece = len(row.tokens) // pieces
    is_copied = np.isin(np.arange(pieces), row.sources)[:, None] & (np.arange(piece) >= piece // 10)
    recall[~is_copied.ravel()] = UNKNOWN
    arrays = {"features": hosts.fetch(found_features), "use": use, "recall": recall}
    if first_not_finite(arrays):
        raise KvlabError(
            "The activations are not finite. Check the weights, or try --dtype float32."
        )
    return arrays


@jax.jit
@follows_mesh
def forward(model: Decoder, tokens: Array) -> tuple[Array, list[LayerTerms]]:
    """Returns one row's features, and the terms of each evicting layer's attention."""
    taps = model.hidden_states(tokens, taps=["inputs", "midway"]).taps
    layers, positions = evicting_layers(model), jnp.arange(tokens.shape[1])[None]
    each = [features(x, taps["inputs"][i], positions)[0] for i, x in layers.items()]
    stacked = jnp.stack([pad_to(x, 1, max(y.shape[1] for y in each)) for x in each], axis=1)
    attention = [
        _layer_terms(model.blocks[i], x, taps["inputs"][i], taps["midway"][i])
        for i, x in layers.items()
    ]
    return stacked.astype(jnp.bfloat16), attention


def _layer_terms(
    block: Block, layer: SoftmaxAttention, inputs: Array, residual: Array
) -> LayerTerms:
    positions = jnp.arange(inputs.shape[1])[None]
    queries, unrotated = (
        layer.scale * layer.queries(inputs, x)[0].astype(jnp.float32)
        for x in (positions, 0 * positions)
    )
    keys, values = (x[0] for x in layer.expand(layer.compress(inputs, positions), positions))
    heads = queries.shape[1]
    values = jnp.repeat(values, heads // values.shape[1], axis=1).swapaxes(0, 1)
    output = block.residual_scale * layer.output.kernel[...].astype(jnp.float32)
    residuals = jnp.sum(residual[0].astype(jnp.float32) ** 2, axis=1)
    if (norm := block.attention_post_norm) is not None:
        mixed = layer(inputs, Context(positions, jnp.ones_like(positions)))[0][0]
        if isinstance(norm, LayerNorm):
            output, mixed = (x - x.mean(axis=1, keepdims=True) for x in (output, mixed))
        output, residuals = output * norm.gain[...], residuals / norm.inverse_rms(mixed)[:, 0] ** 2
    output = output.reshape(heads, values.shape[2], -1)
    gram = einsum("hvw,huw->hvu", output, output, jnp.float32)
    gates = None
    if layer.gate is not None:
        gates = jax.nn.sigmoid(layer.gate(inputs)[0].astype(jnp.float32))
        gates = gates.reshape(-1, heads, values.shape[2])
    sinks = None if layer.learned_sinks is None else layer.learned_sinks[:, None, None]
    return LayerTerms(queries, unrotated, keys, values, gram, gates, residuals, sinks)


def _squared_sizes(
    values: Float[Array, "head time value"], gram: Float[Array, "head value value"]
) -> Float[Array, "head time"]:
    return jnp.sum(einsum("htv,hvu->htu", values, gram, jnp.float32) * values, axis=2).clip(0)


@functools.partial(jax.jit, static_argnums=(3, 4))
@follows_mesh
def _labels(
    attention: LayerTerms,
    in_bin: Bool[Array, "query_piece key_piece bin"],
    recalls: Bool[Array, "query_piece key_piece"],
    groups: int,
    padded_groups: int,
) -> tuple[Float[Array, "time group bin"], Float[Array, "time group"]]:
    pieces, time = len(in_bin), len(attention.queries)
    piece = time // pieces
    spans = np.array_split(np.arange(pieces), _QUERY_CHUNKS)
    found = [_by_piece(attention, x[0] * piece, (x[-1] + 1) * piece, piece, groups) for x in spans]
    sums, largest = (jnp.concatenate(x) for x in zip(*found, strict=True))
    in_bin, recalls = (jnp.repeat(x, piece, axis=1) for x in (in_bin, recalls))
    counts = piece * in_bin.sum(axis=0)[:, None]
    use = einsum("qgt,qtb->tgb", sums, in_bin, jnp.float32) / jnp.maximum(counts, 1)
    recall = jnp.where(recalls[:, None], largest, UNKNOWN).max(axis=0).T
    padding = (0, 0), (0, padded_groups - groups)
    return (
        jnp.pad(jnp.where(counts, use, UNKNOWN), (*padding, (0, 0)), constant_values=UNKNOWN),
        jnp.pad(recall, padding, constant_values=UNKNOWN),
    )


def _by_piece(
    attention: LayerTerms, start: int, stop: int, piece: int, groups: int
) -> tuple[Float[Array, "piece group time"], Float[Array, "piece group time"]]:
    """Returns the sum and the maximum of each token's contributions to each piece of queries."""
    time, heads, width = attention.queries.shape
    keys, values = attention.keys[:stop].swapaxes(0, 1), attention.values[:, :stop]
    gram, gates = attention.gram, attention.gates
    ungated = _squared_sizes(values, gram)[:, None]

    def gated(gate: Float[Array, "head value"]) -> Array:
        return _squared_sizes(values, gate[:, :, None] * gram * gate[:, None])

    def one(at: Array) -> tuple[Array, Array]:
        queries = attention.queries[at].swapaxes(0, 1).reshape(len(keys), -1, width)
        logits = einsum("gqk,gsk->gqs", queries, keys, jnp.float32).reshape(heads, piece, stop)
        logits = jnp.where(jnp.arange(stop) <= at[:, None], logits, -jnp.inf)
        shares = softmax_with_sinks(logits, attention.sinks) ** 2 / attention.residuals[at, None]
        shares *= ungated if gates is None else jax.lax.map(gated, gates[at]).swapaxes(0, 1)
        sums, largest = (x.reshape(groups, -1, stop) for x in (shares.sum(1), shares.max(1)))
        return pad_to(sums.sum(1), 1, time), pad_to(largest.max(1), 1, time)

    return jax.lax.map(one, jnp.arange(start, stop).reshape(-1, piece))
