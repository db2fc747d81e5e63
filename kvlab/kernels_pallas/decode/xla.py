"""Decode attention in XLA: over the whole KV cache at once, or blockwise with an online softmax.

XLA copies a slice before multiplying it, so blocks cost several times more per slot. A CPU uses
them only when the cache is mostly empty, when keys must be rebuilt, when an unfilled slot holds NaN
or infinity, or for a long MLA latent, which a single pass would read from memory twice. On an
accelerator a data-dependent choice would wait for the host, so dot-product scores take one pass.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.decode.scores import DotScores, Scores, Values, unchanged, value_parts
from kvlab.kernels_pallas.decode.tile import Running
from kvlab.kernels_pallas.online_softmax import softmax_block
from kvlab.kernels_pallas.products import einsum
from kvlab.kernels_pallas.tiles import row_sum
from kvlab.kernels_pallas.trigonometry import cos_sin

_BLOCK_COST = 4  # cost per slot of the blockwise form, relative to a single pass

Carry = tuple[Running, Array | None]


def attend(scores: Scores, values: Values, lengths: Array, keep_logits: bool) -> Carry:
    batch, heads, _ = scores.queries[0].shape
    capacity, parts = scores.keys[0].shape[-1], value_parts(scores, values)
    block = min(xla_blocks().decode_slots, capacity)

    def initial() -> Carry:
        logits = jnp.zeros((batch, heads, capacity), jnp.float32) if keep_logits else None
        return Running.empty((batch, heads), [v.shape[2] for v in parts]), logits

    def whole(clean: bool = False) -> Carry:
        logits, filled = _logits(scores), jnp.arange(capacity) < lengths[:, None, None]
        tiles = [jnp.where(filled[:, None], x, 0) if clean else x for x in parts]
        return _update(initial()[0], logits, filled, tiles), logits if keep_logits else None

    def fold(block: int, clean: bool, index: Array, carry: Carry) -> Carry:
        running, all_logits = carry
        # A ragged last block is moved back to fit, and its slots already seen are masked.
        start = jnp.minimum(index * block, capacity - block)
        slot = start + jnp.arange(block)
        filled = (slot >= index * block) & (slot < lengths[:, None, None])

        def read(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, block, axis=3)

        logits = _logits(scores.map(unchanged, read, unchanged))
        if all_logits is not None:
            all_logits = lax.dynamic_update_slice_in_dim(all_logits, logits, start, axis=2)
        tiles = [jnp.where(filled[:, None], read(x), 0) if clean else read(x) for x in parts]
        return _update(running, logits, filled, tiles), all_logits

    def in_blocks(block: int, clean: bool, slots: Array | int, start: Carry) -> Carry:
        return lax.fori_loop(0, -(-slots // block), functools.partial(fold, block, clean), start)

    longest, long_block = lengths.max(), xla_blocks().decode_long_slots
    if not xla_blocks().loops and (isinstance(scores, DotScores) or block == capacity):
        return whole(clean=True)
    if not isinstance(scores, DotScores):
        return in_blocks(block, True, longest if xla_blocks().loops else capacity, initial())
    if values is None and long_block and capacity >= 8 * long_block:
        done, (running, logits) = jnp.array(True), in_blocks(long_block, False, longest, initial())
    else:  # even for a small cache: outside a conditional, XLA copies it to fuse its update
        done = _BLOCK_COST * jnp.maximum(longest, block) >= capacity
        running, logits = lax.cond(done, whole, initial)
    done &= jnp.isfinite(sum(x.sum() for x in running.sums))
    running = jax.tree.map(lambda x, empty: jnp.where(done, x, empty), running, initial()[0])
    return in_blocks(block, True, jnp.where(done, 0, longest), (running, logits))


def _update(running: Running, logits: Array, filled: Array, parts: Sequence[Array]) -> Running:
    weights, rescale, row_max = softmax_block(logits, filled, running.row_max)

    def weighted_sum(part: Array) -> Array:
        # With the cache on the right, a CPU would repack it first. The barrier keeps XLA from
        # swapping the operands to save the transpose.
        grouped = weights.reshape(len(part), part.shape[1], -1, part.shape[3])
        total = lax.optimization_barrier(einsum("bgws,bghs->bgwh", part, grouped, part.dtype))
        return total.mT.reshape(*weights.shape[:2], -1)

    sums = tuple(rescale * x + weighted_sum(y) for x, y in zip(running.sums, parts, strict=True))
    return Running(row_max, rescale * running.total + row_sum(weights), sums)


def _product(query: Array, keys: Array) -> Array:
    batch, heads, width = query.shape
    grouped = query.reshape(batch, keys.shape[1], -1, width)
    return einsum("bghw,bgws->bghs", grouped, keys, keys.dtype).reshape(batch, heads, -1)


def _logits(scores: Scores) -> Array:
    dtype = scores.keys[0].dtype
    if isinstance(scores, DotScores):
        keys, key_scale = scores.keys, scores.key_scale
    else:
        # With a batch axis of its own, the product comes out in this order, and is not transposed.
        up = jnp.broadcast_to(scores.up, (len(scores.residual), *scores.up.shape))
        k = scores.shared + einsum("bgkr,bgrs->bgks", up, scores.residual, dtype)
        key_scale = None
        if scores.gain is not None:
            key_scale = lax.rsqrt(jnp.mean(k * k, axis=2, keepdims=True) + scores.epsilon)
            k *= scores.gain
        keys = tuple((k * x).astype(dtype) for x in cos_sin(scores.positions * scores.frequencies))
    logits, *others = (_product(q, k) for q, k in zip(scores.queries, keys, strict=True))
    logits = sum(others, logits)
    if key_scale is not None:
        logits *= jnp.repeat(key_scale[:, :, 0], logits.shape[1] // key_scale.shape[1], axis=1)
    return logits
