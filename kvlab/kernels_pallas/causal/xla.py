"""Attention in blocks, with an online softmax. The backward pass recomputes each block."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.causal import reference
from kvlab.kernels_pallas.tiles import MASKED, einsum, pad_to, round_up, row_sum, softmax_block


def attend(q: Array, k: Array, v: Array, segment_ids: Array, scale: float) -> Array:
    batch, time, heads, width = q.shape
    length, groups = k.shape[1:3]
    block = xla_blocks().causal_tokens
    if time * length <= block * block:
        return reference.attend(q, k, v, segment_ids, scale)

    def blocks(x: Array) -> Array:
        size = min(block, x.shape[1])
        x = pad_to(x, 1, round_up(x.shape[1], size))
        return x.reshape(x.shape[0], -1, size, *x.shape[2:]).swapaxes(0, 1)

    index = jnp.arange(length)[None]
    keys = tuple(map(blocks, (k, v, index, segment_ids)))

    @jax.checkpoint
    def attend_block(queries: tuple[Array, ...]) -> Array:
        q, query_index, query_ids = queries

        @jax.checkpoint
        def fold(running: tuple[Array, ...], keys: tuple[Array, ...]) -> tuple[tuple, None]:
            k, v, key_index, key_ids = keys
            mask = reference.visible(query_index[0], key_index[0], query_ids, key_ids)
            mask &= (key_ids != 0)[:, None, None, None]

            def update(peak: Array, total: Array, out: Array) -> tuple[Array, ...]:
                logits = scale * einsum("btghw,bsgw->bghts", q, k, q.dtype)
                weights, rescale, peak = softmax_block(logits, mask, peak)
                out = rescale * out + einsum("bghts,bsgw->bghtw", weights, v, v.dtype)
                return peak, rescale * total + row_sum(weights), out

            # Skips the future, other documents and empty slots.
            return lax.cond(mask.any(), update, lambda *same: same, *running), None

        rows = (batch, groups, heads // groups, q.shape[1])
        zeros = jnp.zeros((*rows, 1), jnp.float32)
        start = (zeros + MASKED, zeros, jnp.zeros((*rows, v.shape[-1]), jnp.float32))
        (_, total, out), _ = lax.scan(fold, start, keys)
        return (out / jnp.where(total == 0, 1.0, total)).astype(v.dtype)

    grouped = q.reshape(batch, time, groups, -1, width)
    queries = tuple(map(blocks, (grouped, index[:, -time:], segment_ids[:, -time:])))
    out = lax.map(attend_block, queries).transpose(1, 0, 4, 2, 3, 5)
    return out.reshape(batch, -1, heads, v.shape[-1])[:, :time]
