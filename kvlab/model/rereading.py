"""Rates a prompt's tokens by the attention that they get while the model repeats them (KVzip).

Each piece of the prompt is fed once more on top of the cache, after a request to repeat it. A
slot's rating is the largest weight that any of those queries gives it, in a softmax over only the
sinks, the piece and the fed tokens. Nothing that is fed stays in the cache.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kvlab.attention import Context, SlotCache, SoftmaxAttention
from kvlab.attention.cache.moves import repeated
from kvlab.kernels_pallas.padding import pad_to, round_up
from kvlab.kernels_pallas.products import einsum
from kvlab.model.packing import TokenInts, default_positions, padding_last, reorder
from kvlab.model.split import FlatModule, SplitModel
from kvlab.parallel.sharding import entering_layer, follows_mesh
from kvlab.retention import Policy

_CUE = 8  # tokens that tell the model where a later piece starts
_QUERIES_AT_ONCE = 128


class _Piece(NamedTuple):
    context: Context  # of the tokens that are fed
    start: Int[Array, " batch"]  # the positions of the tokens that they repeat
    end: Int[Array, " batch"]


def fed_length(policy: Policy, requests: Mapping[str, Any], prompt: int) -> int:
    """Returns the most tokens that are fed after a prompt of this length."""
    return min(prompt, policy.reread_piece) + len(requests["later"]) + _CUE + len(requests["after"])


def reread(
    model: SplitModel,
    policy: Policy,
    requests: Mapping[str, Any],
    layers: Sequence[Any],
    tokens: TokenInts,
    context: Context,
) -> list[Any]:
    """Returns the layers' caches, which have just read the tokens, with those tokens' ratings."""
    layers, size = list(layers), min(policy.reread_piece, tokens.shape[1])
    for first in range(0, tokens.shape[1], size):
        x, piece = _fed(model.ends, size, requests, tokens, context, np.int32(first))
        for index, layer in enumerate(model.layers):
            x, rating = layer.run(_through_layer, policy.sinks, layers[index], piece, x)
            if rating is not None:
                layers[index] = replace(layers[index], stats=layers[index].stats | rating)
    return layers


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _fed(
    ends: FlatModule,
    size: int,
    requests: Mapping[str, Array],
    tokens: TokenInts,
    context: Context,
    first: Array,
) -> tuple[Array, _Piece]:
    """Embeds the request for one piece, and that piece."""
    batch, time = tokens.shape
    offset, lengths = context.positions[:, :1], context.lengths[:, None]
    opening = requests["before"][:time]  # of the chat template, which is not repeated
    skipped = jnp.cumprod(tokens[:, : len(opening)] == opening, axis=1).sum(1, keepdims=True)
    start = first + jnp.where(offset == 0, skipped, 0)
    is_first, end = (offset == 0) & (first == 0), jnp.minimum(start + size, lengths)

    def span(index: Array, is_real: Any) -> tuple[Array, Array]:
        return reorder(tokens, index.clip(0, time - 1)), is_real & (index < end)

    def text(name: str, is_real: Any) -> tuple[Array, Array]:
        shape = batch, len(requests[name])
        return jnp.broadcast_to(requests[name], shape), jnp.broadcast_to(is_real, shape)

    # The tokens before an earlier prompt's end are not known here, so its start is the cue.
    cue = span(jnp.maximum(start - _CUE, 0) + jnp.arange(_CUE), ~is_first)
    request = [text("first", is_first), text("later", ~is_first), cue, text("after", True)]
    parts = [*request, span(start + jnp.arange(size), True)]
    fed, real = (jnp.concatenate(x, axis=1) for x in zip(*parts, strict=True))
    order, _ = padding_last(ids := (real & (start < end)).astype(jnp.int32))
    fed, ids = reorder(fed, order), reorder(ids, order)
    asking = Context(default_positions(ids, (offset + lengths)[:, 0]), ids)
    piece = _Piece(asking, (offset + start)[:, 0], (offset + end)[:, 0])
    return ends.module.embed(fed, asking), piece


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _through_layer(
    part: FlatModule, sinks: int, cache: Any, piece: _Piece, x: Array
) -> tuple[Array, dict[str, Array] | None]:
    block, x = entering_layer(part.module, x)
    if not isinstance(cache, SlotCache):
        return block.in_pieces(x, piece.context, cache)[0], None
    roomy = cache.resized(cache.capacity + x.shape[1])
    out = block.in_pieces(x, replace(piece.context, max_filled=cache.capacity), roomy)[0]
    if "rating" not in cache.stats:
        return out, None
    positions, old = cache.token_positions, cache.stats["rating"]
    start, end = piece.start[:, None, None], piece.end[:, None, None]
    is_repeated = cache.filled_by_head & (positions >= start) & (positions < end)
    visible = is_repeated | (cache.filled_by_head & (positions < jnp.minimum(sinks, start)))
    found = _largest_weights(
        block.attention, block.attention_norm(x), piece.context, cache, visible
    )
    found = found.reshape(*positions.shape[:2], -1, found.shape[2]).max(axis=2, keepdims=True)
    return out, {"rating": jnp.where(is_repeated[:, :, None], found.astype(old.dtype), old)}


def _largest_weights(
    layer: SoftmaxAttention, inputs: Array, context: Context, cache: SlotCache, visible: Array
) -> Float[Array, "batch key_head slot"]:
    queries = layer.scale * layer.queries(inputs, context.positions)
    own = layer.expand(layer.compress(inputs, context.positions), context.positions)[0]
    (batch, time, heads, width), cached = own.shape, layer.expand(*cache.read())[0]
    keys = jnp.concatenate([cached[:, :, :: cached.shape[2] // heads], own], axis=1)
    visible, size = repeated(visible, heads, 1)[:, :, None, None], min(_QUERIES_AT_ONCE, time)
    queries = pad_to(queries, 1, round_up(time, size)).reshape(batch, -1, size, *queries.shape[2:])

    def fold(block: Array, largest: Array) -> Array:
        asking = queries[:, block].reshape(batch, size, heads, -1, width)
        logits = einsum("btghk,bsgk->bghts", asking, keys, own.dtype)
        index = (block * size + jnp.arange(size))[:, None]
        earlier = jnp.where(visible, logits[..., : cache.capacity], -jnp.inf)
        fed = jnp.where(jnp.arange(time) <= index, logits[..., cache.capacity :], -jnp.inf)
        total = jnp.logaddexp(*(jax.nn.logsumexp(y, axis=4, keepdims=True) for y in (earlier, fed)))
        is_real = index < context.lengths[:, None, None, None, None]
        return jnp.maximum(largest, jnp.where(is_real, earlier - total, -jnp.inf).max(axis=(2, 3)))

    nothing = jnp.full((batch, heads, cache.capacity), -jnp.inf)
    return jnp.exp(jax.lax.fori_loop(0, -(-context.lengths.max() // size), fold, nothing))
