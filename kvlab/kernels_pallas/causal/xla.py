"""Causal attention in XLA: whole, or in blocks with an online softmax and rematerialisation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.online_softmax import MASKED, OnlineSoftmax, softmax_with_sinks
from kvlab.kernels_pallas.padding import pad_to, round_up
from kvlab.kernels_pallas.products import einsum

_MAX_UNBLOCKED = 512 * 512  # up to this many logits, the full matrix is faster than blocks


class Call(NamedTuple):
    """What every back end's `attend` takes: the arguments of `causal_attention`, made regular."""

    q: Array  # like k and v, in one dtype and 0 at padding
    k: Array
    v: Array
    segment_ids: Array  # 1, 2, 3, ... along each row, and 0 for padding
    sinks: Array | None  # [batch, head]
    scale: float
    window: int | None


def _visible(
    query_index: Array, key_index: Array, query_ids: Array, key_ids: Array, window: int | None
) -> Array:
    """Returns the causal, window and document mask, for logits [batch, group, head, query, key]."""
    age = query_index[:, None] - key_index
    near = (age >= 0) & (age < window) if window else age >= 0
    return (near & (query_ids[:, :, None] == key_ids[:, None, :]))[:, None, None]


def reference(call: Call) -> Array:
    """Attends through the full matrix of logits, which is also fastest on short rows."""
    q, k, v, segment_ids, sinks, scale, window = call
    batch, time, heads, width = q.shape
    past, groups = k.shape[1] - time, k.shape[2]
    index = jnp.arange(past + time)
    grouped = q.reshape(batch, time, groups, -1, width)
    logits = scale * einsum("btghw,bsgw->bghts", grouped, k, q.dtype)
    mask = _visible(index[past:], index, segment_ids[:, past:], segment_ids, window)
    sinks = None if sinks is None else sinks.reshape(batch, groups, -1, 1, 1)
    weights = softmax_with_sinks(jnp.where(mask, logits, MASKED), sinks)
    return einsum("bghts,bsgw->btghw", weights, v, v.dtype).reshape(batch, time, heads, -1)


def attend(call: Call) -> Array:
    q, k, v, segment_ids, sinks, scale, window = call
    batch, time, heads, width = q.shape
    length, groups = k.shape[1:3]
    if time * length <= _MAX_UNBLOCKED:
        return reference(call)

    def blocks(x: Array, size: int) -> Array:
        """Reshapes [batch, time, ...] to [block, batch, ..., time in the block, width]."""
        size = min(size, x.shape[1])
        x = pad_to(x, 1, round_up(x.shape[1], size)).reshape(len(x), -1, size, *x.shape[2:])
        return jnp.moveaxis(x, (1, 2), (0, -2 if x.ndim > 3 else -1))

    index, (query_block, key_block) = jnp.arange(length)[None], xla_blocks().causal_tokens
    keys = tuple(blocks(x, key_block) for x in (k, v, index, segment_ids))

    def within_reach(query_index: Array) -> tuple[Array, ...]:
        """Returns the key blocks that a block of queries can see through its window."""
        if not window:
            return keys
        count = min(-(-(window + query_index.size - 2) // key_block) + 1, len(keys[0]))
        first = jnp.maximum(query_index[0, 0] - window + 1, 0) // key_block
        return tuple(lax.dynamic_slice_in_dim(x, first, count) for x in keys)

    @jax.checkpoint
    def attend_block(queries: tuple[Array, ...]) -> Array:
        q, query_index, query_ids = queries
        q = q.reshape(batch, groups, -1, width)  # a group's heads and tokens, as one matrix
        scaled = q.dtype == jnp.float32  # which saves a pass over the logits; bf16 would round
        q = scale * q if scaled else q

        @jax.checkpoint
        def fold(running: OnlineSoftmax, keys: tuple[Array, ...]) -> tuple[OnlineSoftmax, None]:
            k, v, key_index, key_ids = keys
            mask = _visible(query_index[0], key_index[0], query_ids, key_ids, window)[:, 0]
            mask &= (key_ids != 0)[:, None, None]

            def update(masked: bool, running: OnlineSoftmax) -> OnlineSoftmax:
                logits = einsum("bgtw,bgsw->bgts", q, k, q.dtype)
                logits = logits if scaled else scale * logits
                if masked:
                    logits = jnp.where(jnp.tile(mask, (heads // groups, 1)), logits, -jnp.inf)
                running, weights = running.with_logits(logits)
                return running.with_values(einsum("bgts,bgsw->bgtw", weights, v, v.dtype))

            if not xla_blocks().loops:
                return update(True, running), None
            # Skips the future, other documents and empty slots, and masks only at their borders.
            branches: Any = lambda x: x, *(functools.partial(update, x) for x in (True, False))
            return lax.switch(mask.any().astype(int) + mask.all(), branches, running), None

        start = OnlineSoftmax.empty(q.shape[:3], v.shape[-1:])
        running, _ = lax.scan(fold, start, within_reach(query_index))
        if sinks is not None:
            logits = jnp.repeat(sinks, query_index.size, axis=1).reshape(start.total.shape)
            running, _ = running.with_logits(logits)
        out = (running.sums[0] / running.denominator).astype(v.dtype)
        return out.reshape(batch, heads, -1, v.shape[-1])

    queries = tuple(blocks(x, query_block) for x in (q, index[:, -time:], segment_ids[:, -time:]))
    out = lax.map(attend_block, queries).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, -1, heads, v.shape[-1])[:, :time]
