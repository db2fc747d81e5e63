"""Decode attention in XLA: over the whole KV cache at once, or blockwise with an online softmax.

No form holds a second copy of the cache. A single pass multiplies it where it lies, unfilled slots
included, with weights of 0 for those. Only if one of them held NaN or infinity is the result
computed again, in blocks that are masked first.

XLA copies a slice before multiplying it, so blocks cost several times more per slot. They serve a
cache that must be converted first: quantised, of another dtype than the product's, or with keys to
rebuild. On a CPU such a block stays in the processor's cache. A CPU also takes blocks when the
cache is mostly empty, and for a long MLA latent, which a single pass would read from memory twice.
It multiplies an int8 cache whole, in integers.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.decode import pool
from kvlab.kernels_pallas.decode.integer_products import LONGEST_SUM, times_keys, times_values
from kvlab.kernels_pallas.decode.quantized import Cached, Plane, Quantized, dequantized
from kvlab.kernels_pallas.decode.scores import (
    DotScores,
    Scores,
    Spans,
    Values,
    unchanged,
    value_parts,
)
from kvlab.kernels_pallas.online_softmax import MASKED, OnlineSoftmax
from kvlab.kernels_pallas.products import cos_sin, einsum, operand_dtype, row_sum
from kvlab.kernels_pallas.target import target_platform

_BLOCK_COST = 4  # cost per slot of the blockwise form, relative to a single pass
_MIN_BLOCKS = 8  # so that a block in float32 is no larger than a whole cache in 4 bits

Carry = tuple[OnlineSoftmax, Array | None]


def reference(
    scores: Scores, values: Values, lengths: Array, spans: Spans | None
) -> tuple[tuple, Array, Array]:
    """Returns the outputs, attention weights and log-sum-exp, with KV heads repeated per head."""
    if spans is not None:
        scores, values = pool.map_pooled(lambda x: pool.unpooled(x, spans), scores, values)
    heads = scores.queries[0].shape[1]
    filled = jnp.arange(scores.keys[0].shape[-1]) < lengths[:, None, None]

    def per_head(x: Cached) -> Array:
        return jnp.repeat(dequantized(x).astype(jnp.float32), heads // x.shape[1], axis=1)

    if scores.mask is not None:
        filled &= per_head(scores.mask)[:, :, 0] != 0

    if isinstance(scores, DotScores):
        keys, key_scale = scores.keys, scores.key_scale
    else:
        shared, residual = map(dequantized, scores.keys)
        k = shared + jnp.sum(scores.up[..., None].astype(jnp.float32) * residual[:, :, None], 3)
        if scores.gain is not None:
            k = scores.gain * k / jnp.sqrt(jnp.mean(k**2, axis=2, keepdims=True) + scores.epsilon)
        angle = scores.positions * scores.frequencies
        keys, key_scale = (k * jnp.cos(angle), k * jnp.sin(angle)), None
    logits = sum(
        jnp.sum(q[..., None] * per_head(k), axis=2)
        for q, k in zip(scores.queries, keys, strict=True)
    )
    if key_scale is not None:
        logits *= per_head(key_scale)[:, :, 0]
    mass = jnp.where(filled, jax.nn.softmax(jnp.where(filled, logits, MASKED)), 0.0)
    outputs = tuple(
        jnp.sum(mass[:, :, None] * per_head(v), axis=-1, where=filled[:, :, None])
        for v in value_parts(scores, values)
    )
    return outputs, mass, jax.nn.logsumexp(jnp.where(filled, logits, -jnp.inf), axis=-1)


def attend(
    scores: Scores, values: Values, lengths: Array, spans: Spans | None, keep_logits: bool
) -> Carry:
    if spans is not None and xla_blocks().loops:
        return _by_groups(scores, value_parts(scores, values), lengths, spans, keep_logits)
    if spans is not None:
        scores, values = pool.map_pooled(lambda x: pool.unpooled(x, spans), scores, values)
    batch, heads, _ = scores.queries[0].shape
    capacity, parts = scores.keys[0].shape[-1], value_parts(scores, values)
    table, dtype, cached = xla_blocks(), scores.queries[0].dtype, (*scores.keys, *parts)
    block = min(capacity, table.decode_slots, max(-(-capacity // _MIN_BLOCKS), 256))

    def initial() -> Carry:
        logits = jnp.zeros((batch, heads, capacity), jnp.float32) if keep_logits else None
        return OnlineSoftmax.empty((batch, heads), [v.shape[2] for v in parts]), logits

    def whole(clean: bool = False) -> Carry:
        logits, filled = _logits(scores), jnp.arange(capacity) < lengths[:, None, None]
        tiles = _cleaned(parts, filled) if clean else parts
        return _update(initial()[0], logits, filled, tiles, dtype), logits if keep_logits else None

    def in_blocks(block: int, clean: bool, slots: Array | int, start: Carry) -> Carry:
        read = functools.partial(_block_of, scores, parts, 0, block)
        fold = functools.partial(_fold, read, lengths, capacity, block, clean)
        return lax.fori_loop(0, -(-slots // block), fold, start)

    longest, long_block = lengths.max(), table.decode_long_slots
    if isinstance(scores, DotScores) and all(map(_in_integers, cached)):
        return whole(clean=True)  # which masks only the scales
    if any(isinstance(x, Quantized) or x.dtype != operand_dtype(dtype) for x in cached):
        if table.loops:
            return _by_rows(scores, parts, lengths, initial())
        return in_blocks(block, True, capacity, initial())
    if not isinstance(scores, DotScores):
        return in_blocks(block, True, longest if table.loops else capacity, initial())
    if not table.loops:
        done, (running, logits) = jnp.array(True), whole()
    elif values is None and long_block and capacity >= 8 * long_block:
        done, (running, logits) = jnp.array(True), in_blocks(long_block, False, longest, initial())
    else:  # even for a small cache: outside a conditional, XLA copies it to fuse its update
        done = _BLOCK_COST * jnp.maximum(longest, block) >= capacity
        running, logits = lax.cond(done, whole, initial)
    done &= jnp.isfinite(sum(x.sum() for x in running.sums))
    running = jax.tree.map(lambda x, empty: jnp.where(done, x, empty), running, initial()[0])
    return in_blocks(block, True, jnp.where(done, 0, longest), (running, logits))


def _by_rows(scores: Scores, parts: Sequence[Cached], lengths: Array, start: Carry) -> Carry:
    """Attends from a few rows at a time, each to only the blocks that it has filled."""
    batch, capacity = len(lengths), scores.keys[0].shape[-1]
    widest = max(x.shape[1] * x.shape[2] for x in (*scores.keys, *parts))
    slots = max(xla_blocks().decode_codes // widest, 128)
    block = -(-capacity // -(-capacity // slots))  # equal blocks, so that none is mostly overlap
    rows = max(n for n in range(1, max(slots // block, 1) + 1) if batch % n == 0)

    def some_rows(index: Array, carry: Carry) -> Carry:
        def own(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, index * rows, rows)

        def put(x: Array, update: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(x, update, index * rows, 0)

        asking, filled = scores.map(own, unchanged, unchanged), own(lengths)
        read = functools.partial(_block_of, asking, parts, index * rows, block)
        fold = functools.partial(_fold, read, filled, capacity, block, True)
        found = lax.fori_loop(0, -(-filled.max() // block), fold, jax.tree.map(own, carry))
        return jax.tree.map(put, carry, found)

    return lax.fori_loop(0, batch // rows, some_rows, start)


def _by_groups(
    scores: Any, parts: tuple[Cached, ...], lengths: Array, spans: Spans, keep_logits: bool
) -> Carry:
    """Attends from one KV head of a pool at a time, to only the blocks that it has filled."""
    (rows, heads, _), groups = scores.queries[0].shape, len(spans.offsets)
    block = min(spans.longest, xla_blocks().decode_pool_slots)

    def one_group(group: Array) -> Carry:
        def own(x: Array) -> Array:
            return x.reshape(-1, groups, *x.shape[1:])[:, group]

        queries, mask, filled = jax.tree.map(own, (scores.queries, scores.mask, lengths))

        def read(start: Array) -> tuple[Scores, Any]:
            def block_of(x: Array) -> Array:
                return pool.slots_of(x, spans, group, start, block)

            visible = None if mask is None else lax.dynamic_slice_in_dim(mask, start, block, axis=3)
            asking = replace(scores, queries=queries, mask=visible)
            found = pool.map_pooled(block_of, asking, parts)
            return jax.tree.map(
                _with_float_codes, found, is_leaf=lambda x: isinstance(x, Quantized)
            )

        logits = jnp.zeros((len(filled), heads, spans.longest), "float32") if keep_logits else None
        start = OnlineSoftmax.empty((len(filled), heads), [x.shape[2] for x in parts]), logits
        fold = functools.partial(_fold, read, filled, spans.longest, block, True)
        return lax.fori_loop(0, -(-filled.max() // block), fold, start)

    found = lax.map(one_group, jnp.arange(groups))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, *x.shape[2:]), found)


def _block_of(scores: Scores, parts: Any, first_row: Any, block: int, start: Array) -> tuple:
    """Returns a block of slots, for as many rows as `scores` has queries."""

    def read(x: Array) -> Array:
        shape = (len(scores.queries[0]), *x.shape[1:3], block)
        return pool.slice_of(x, (first_row, 0, 0, start), shape)

    keys = scores.map(unchanged, lambda x: jax.tree.map(read, x), unchanged)
    return keys, jax.tree.map(read, parts)


def _fold(
    read: Callable,
    lengths: Array,
    capacity: int,
    block: int,
    clean: bool,
    index: Array,
    carry: Carry,
) -> Carry:
    """Adds a block to the online softmax. `read(first slot)` gives its scores and values."""
    running, all_logits = carry
    # A ragged last block is moved back to fit, and its slots already seen are masked.
    start = jnp.minimum(index * block, capacity - block)
    slot = start + jnp.arange(block)
    filled = (slot >= index * block) & (slot < lengths[:, None, None])
    scores, parts = read(start)
    logits = _logits(scores)
    if all_logits is not None:
        all_logits = lax.dynamic_update_slice_in_dim(all_logits, logits, start, axis=2)
    tiles = _cleaned(parts, filled) if clean else parts
    return _update(running, logits, filled, tiles, scores.queries[0].dtype), all_logits


def _cleaned(parts: Sequence[Cached], filled: Array) -> Sequence[Cached]:
    """Zeroes the floats of unfilled slots, which may be NaN."""

    def cleaned(x: Array) -> Array:
        return x if jnp.issubdtype(x.dtype, jnp.integer) else jnp.where(filled[:, None], x, 0)

    return jax.tree.map(cleaned, parts)


def _with_float_codes(x: Any) -> Cached:
    """Converts 8-bit codes, since a pool's small blocks are multiplied faster as floats."""
    return replace(x, codes=x.codes.astype(jnp.float32)) if _in_integers(x) else x


def _in_integers(x: Cached) -> bool:
    is_int8 = isinstance(x, Quantized) and x.bits == 8 and x.codes.dtype == jnp.int8
    return is_int8 and target_platform() == "cpu" and x.shape[3] <= LONGEST_SUM


def _update(
    running: OnlineSoftmax, logits: Array, filled: Array, parts: Sequence[Cached], dtype: Any
) -> OnlineSoftmax:
    running, weights = running.with_logits(logits, filled)

    def weighted_sum(part: Cached) -> Array:
        grouped = weights.reshape(part.shape[0], part.shape[1], -1, part.shape[3])
        values = _codes(part) if isinstance(part, Quantized) else part
        scaled = grouped * part.scale if isinstance(part, Quantized) else grouped
        if _in_integers(part):
            total = times_values(scaled, values)
        else:
            # With the cache on the right, a CPU would repack it first. The barrier keeps XLA from
            # swapping the operands to save the transpose.
            total = lax.optimization_barrier(einsum("bgws,bghs->bgwh", values, scaled, dtype)).mT
        if isinstance(part, Quantized) and part.offset is not None:
            total += row_sum(grouped * part.offset)
        return total.reshape(*weights.shape[:2], -1)

    return running.with_values(*map(weighted_sum, parts))


def _codes(x: Quantized) -> Array:
    """Equals `x.unpacked()`, without the concatenation that XLA does not vectorise on a CPU."""
    if x.bits == 8:
        return x.codes

    def fields(plane: Plane) -> Array:
        rows = x.codes[:, :, None, plane.first : plane.first + plane.rows].astype(jnp.int32)
        return plane.field(rows, jnp.arange(8 // plane.bits)[:, None, None]).reshape(x.shape)

    return x.joined([*map(fields, x.planes)])


def _product(query: Array, keys: Cached) -> Array:
    batch, heads, width = query.shape
    grouped = query.reshape(batch, keys.shape[1], -1, width)
    codes = _codes(keys) if isinstance(keys, Quantized) else keys
    if _in_integers(keys):
        logits = times_keys(grouped, codes)
    else:
        logits = einsum("bghw,bgws->bghs", grouped, codes, query.dtype)
    if isinstance(keys, Quantized):
        logits *= keys.scale
        if keys.offset is not None:
            logits += row_sum(grouped.astype(jnp.float32)) * keys.offset
    return logits.reshape(batch, heads, -1)


def _logits(scores: Scores) -> Array:
    heads, dtype = scores.queries[0].shape[1], scores.queries[0].dtype

    def per_head(x: Array) -> Array:
        return jnp.repeat(x[:, :, 0], heads // x.shape[1], axis=1)

    if isinstance(scores, DotScores):
        keys, key_scale = scores.keys, scores.key_scale
    else:
        shared, residual = map(dequantized, scores.keys)
        # With a batch axis of its own, the product comes out in this order, and is not transposed.
        up = jnp.broadcast_to(scores.up, (len(residual), *scores.up.shape))
        k = shared + einsum("bgkr,bgrs->bgks", up, residual, dtype)
        key_scale = None
        if scores.gain is not None:
            key_scale = lax.rsqrt(jnp.mean(k * k, axis=2, keepdims=True) + scores.epsilon)
            k *= scores.gain
        keys = tuple((k * x).astype(dtype) for x in cos_sin(scores.positions * scores.frequencies))
    logits, *others = (_product(q, k) for q, k in zip(scores.queries, keys, strict=True))
    logits = sum(others, logits)
    if key_scale is not None:
        logits *= per_head(key_scale)
    if scores.mask is not None:
        logits = jnp.where(per_head(scores.mask) != 0, logits, -jnp.inf)
    return logits
