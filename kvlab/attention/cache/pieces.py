"""Pieces of a full KV cache, in which token n has slot n. Each piece is a `SlotCache` too.

New tokens change only the cache's *tail*: the empty slots, and under a format such as int4 the
latest tokens, which they push out of the exact window. The slots before it are *settled*.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from kvlab.attention.base import Context
from kvlab.attention.cache.exact import NOWHERE
from kvlab.attention.cache.moves import Places
from kvlab.attention.cache.slots import Entries, SlotCache


def settled(cache: SlotCache, lengths: Any) -> Any:
    """Returns the slot at which each row's tail begins, for NumPy's or JAX's `lengths`."""
    exact = cache.exact
    return lengths if exact is None else lengths - (lengths - exact.sinks).clip(0, exact.window)


def tail_slots(cache: SlotCache, lengths: Any, new_tokens: int, arange: Any = jnp.arange) -> Any:
    """Returns the [batch, 1, n] slots of a tail with room for the new tokens."""
    size = new_tokens + (0 if cache.exact is None else cache.exact.window)
    return settled(cache, lengths)[:, None, None] + arange(size)


def gathered(cache: SlotCache, order: Places) -> SlotCache:
    """Returns these slots. Its lengths are still the whole cache's."""
    return cache.map_slots(lambda x: cache.take(x, order), cache.lengths)


def between(piece: SlotCache, start: Any, end: Int[Array, " batch"]) -> SlotCache:
    """Renumbers a piece that was cut at slot `start`, and hides the slots from `end` on."""
    lengths, exact = jnp.clip(end - start, 0, piece.capacity), piece.exact
    if exact is not None:
        slots = exact.slots - jnp.reshape(start, (-1, 1, 1, 1))
        is_inside = (slots >= 0) & (slots < lengths[:, None, None, None])
        exact = replace(exact, slots=jnp.where(is_inside, slots, NOWHERE))
    return replace(piece, lengths=lengths, exact=exact)


def as_tail(piece: SlotCache) -> SlotCache:
    """Corrects the lengths of the slots that `tail_slots` lists."""
    return between(piece, settled(piece, piece.lengths), piece.lengths)


def counted_whole(tail: SlotCache, before: SlotCache) -> SlotCache:
    """Undoes `as_tail` for a tail that has grown, given it as it was cut."""
    start, exact = settled(before, before.lengths), tail.exact
    if exact and before.exact:
        slots = exact.slots + start[:, None, None, None]
        exact = replace(exact, slots=jnp.where(exact.slots == NOWHERE, before.exact.slots, slots))
    return replace(tail, lengths=start + tail.lengths, exact=exact)


def appended_singly(cache: SlotCache, entries: Entries, context: Context) -> SlotCache:
    """Stores tokens exactly as a decode step for each would have."""
    if cache.exact is None:
        return cache.append(entries, context)
    return token_by_token(lambda x, y, at: (x.append(y, at), None), cache, entries, context)[0]


def token_by_token(function: Callable[..., Any], state: Any, inputs: Any, context: Context) -> Any:
    """Scans `function(state, one token's inputs, its context)` over [batch, time, ...] inputs.

    It returns the last state and the outputs, which also are [batch, time, ...].
    """

    def one(state: Any, token: Any) -> Any:
        x, positions, ids = jax.tree.map(lambda y: y[:, None], token)
        return function(state, x, Context(positions, ids))

    tokens = inputs, context.positions, context.segment_ids
    state, outputs = jax.lax.scan(one, state, jax.tree.map(lambda x: x.swapaxes(0, 1), tokens))
    return state, jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), outputs)
