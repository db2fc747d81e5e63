"""Attention from several new tokens to a cache that is read in pieces, each of them only once.

Each function returns an `Attended` of [batch, head, time, ...] arrays, whose one sum is the heads'
output. Those of different pieces are merged with `Attended.joined`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kvlab.attention.base import Attention, Context
from kvlab.attention.cache import Entries, SlotCache
from kvlab.attention.cache.attending import Attended, attend_to
from kvlab.attention.cache.pieces import token_by_token
from kvlab.attention.softmax import Inputs, Positions, SoftmaxAttention
from kvlab.kernels_pallas.decode.scores import Scores, unchanged
from kvlab.kernels_pallas.padding import pad_to, round_up
from kvlab.kernels_pallas.products import einsum

_QUERIES_AT_ONCE = 256


def attend_to_piece(
    layer: SoftmaxAttention, x: Inputs, positions: Positions, piece: SlotCache, with_mass: bool
) -> Attended:
    """Attends from every token to all of the piece's filled slots, as they are stored.

    The tokens become further heads, so that the variant's own `decode` serves them all at once.
    """
    if x.shape[1] > _QUERIES_AT_ONCE:
        attend = functools.partial(attend_to_piece, layer, piece=piece, with_mass=with_mass)
        return _a_few_at_a_time(attend, x, positions)
    (batch, time), heads, dtype = positions.shape, layer.config.num_heads, layer.config.dtype
    found: list[Attended] = []
    decode: Any = layer.decode
    if not layer.can_share_prefix:  # a user's own may expect a row of the cache for each token
        decode, piece = functools.partial(SoftmaxAttention.decode, layer), piece.dequantized()
    piece = layer.readable(piece)

    def by_head(y: Array) -> Array:
        return y.reshape(batch, time, heads, -1).swapaxes(1, 2)

    def attend_as_heads(scores: Scores, values: Sequence[Any] | None) -> tuple[Array, ...]:
        scores = scores.map(
            lambda y: by_head(y).reshape(batch, heads * time, -1).astype(dtype), *[unchanged] * 2
        )
        # With so many queries to a key it is a matrix product, which needs no kernel.
        each = attend_to(piece, scores, values, with_mass, "xla")
        found.append(jax.tree.map(lambda y: y.reshape(batch, heads, time, *y.shape[2:]), each))
        sums = (y.swapaxes(1, 2).reshape(batch * time, heads, -1) for y in found[-1].sums)
        return tuple(y.astype(dtype) for y in sums)

    out = decode(x.reshape(batch * time, 1, -1), positions.reshape(-1, 1), piece, attend_as_heads)
    return found[0]._replace(sums=(by_head(out).astype(jnp.float32),))


def attend_to_tail(
    layer: SoftmaxAttention, x: Inputs, context: Context, tail: SlotCache, is_prompt: bool
) -> Attended:
    """Attends from each token to the cache's tail, to the new tokens before it, and to itself.

    A prompt sees its own tokens unquantised. Otherwise each sees what a decode step would.
    """
    entries, positions = layer.compress(x, context.positions), context.positions
    if tail.exact is None:
        entries = entries if is_prompt else tail.append(entries, context).read()[0]
        return _attend_causally(layer, x, positions, entries)
    if is_prompt:
        own = _attend_causally(layer, x, positions, entries)
        return own.joined(attend_to_piece(layer, x, positions, tail, False))

    def step(tail: SlotCache, token: Any, at: Context) -> tuple[SlotCache, Attended]:
        tail = tail.append(token[1], at)
        return tail, _swapped(attend_to_piece(layer, token[0], at.positions, tail, False))

    return _swapped(token_by_token(step, tail, (x, entries), context)[1])


def output_of(layer: SoftmaxAttention, x: Inputs, found: Attended) -> Inputs:
    """Returns the layer's output, from the attention over all pieces."""
    if (sinks := layer.learned_sinks) is not None:
        found = found.beside(sinks[:, None])
    return layer.projected(x, found.sums[0].swapaxes(1, 2).astype(layer.config.dtype))


def as_decoded(layer: Attention, x: Inputs, context: Context, state: Any) -> tuple[Inputs, Any]:
    """Runs any layer on several tokens, with the results of a decode step for each."""
    if not (isinstance(state, SlotCache) and state.formats):
        return layer.tapped(x, context, state)[:2]

    def step(state: Any, token: Inputs, at: Context) -> tuple[Any, Inputs]:
        out, state, _ = layer.tapped(token, at, state)
        return state, out

    state, out = token_by_token(step, state, x, context)
    return out, state


def _attend_causally(
    layer: SoftmaxAttention, x: Inputs, positions: Positions, entries: Entries
) -> Attended:
    keys, values = layer.expand(entries, positions)
    (batch, time, groups, width), dtype = keys.shape, layer.config.dtype

    def attend(queries: Array, index: Array) -> Attended:
        grouped = queries.reshape(*queries.shape[:2], groups, -1, width)
        logits = layer.scale * einsum("btghk,bsgk->bghts", grouped, keys, dtype)
        logits = jnp.where(jnp.arange(time) <= index[0, :, None], logits, -jnp.inf)
        out = einsum("bghts,bsgv->bghtv", jax.nn.softmax(logits), values, dtype)
        found = Attended((out,), None, jax.nn.logsumexp(logits, axis=-1))
        return jax.tree.map(lambda y: y.reshape(batch, -1, *y.shape[3:]), found)

    inputs = layer.queries(x, positions), jnp.arange(time)[None]
    return attend(*inputs) if time <= _QUERIES_AT_ONCE else _a_few_at_a_time(attend, *inputs)


def _a_few_at_a_time(attend: Callable[..., Attended], *inputs: Array) -> Attended:
    """Attends from a long prompt without holding all of its logits."""
    time = inputs[0].shape[1]

    def cut(x: Array) -> Array:
        x = pad_to(x, 1, round_up(time, _QUERIES_AT_ONCE))
        return x.reshape(len(x), -1, _QUERIES_AT_ONCE, *x.shape[2:]).swapaxes(0, 1)

    def joined(x: Array) -> Array:
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, *x.shape[4:])[:, :, :time]

    return jax.tree.map(joined, jax.lax.map(lambda x: attend(*x), [*map(cut, inputs)]))


def _swapped(found: Attended) -> Attended:
    return jax.tree.map(lambda x: x.swapaxes(1, 2), found)
