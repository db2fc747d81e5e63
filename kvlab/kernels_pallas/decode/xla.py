"""Decode attention as a loop over blocks, which ends at the longest row's last filled slot."""

import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.decode.scores import DotScores, Scores, Values, unchanged, value_parts
from kvlab.kernels_pallas.decode.tile import Running
from kvlab.kernels_pallas.tiles import cos_sin, einsum, row_sum, softmax_block

_BLOCK = 256


def attend(
    scores: Scores, values: Values, lengths: Array, keep_logits: bool
) -> tuple[Running, Array | None]:
    batch, heads, _ = scores.queries[0].shape
    capacity = scores.keys[0].shape[-1]
    block = min(_BLOCK, capacity)

    def fold(index: Array, carry: tuple[Running, Array | None]) -> tuple[Running, Array | None]:
        running, all_logits = carry
        # A ragged last block is moved back to fit, and its slots already seen are masked.
        start = jnp.minimum(index * block, capacity - block)
        slot = start + jnp.arange(block)
        filled = (slot >= index * block) & (slot < lengths[:, None, None])

        def read(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, block, axis=3)

        logits = _logits(scores.map(unchanged, read, unchanged))
        weights, rescale, peak = softmax_block(logits, filled, running.peak)
        sums = tuple(
            rescale * previous
            + _by_group("bghs,bgws->bghw", weights, jnp.where(filled[:, None], read(part), 0))
            for previous, part in zip(running.sums, value_parts(scores, values), strict=True)
        )
        if all_logits is not None:
            all_logits = lax.dynamic_update_slice_in_dim(all_logits, logits, start, axis=2)
        return Running(peak, rescale * running.total + row_sum(weights), sums), all_logits

    running = Running.empty((batch, heads), [v.shape[2] for v in value_parts(scores, values)])
    logits = jnp.zeros((batch, heads, capacity), jnp.float32) if keep_logits else None
    return lax.fori_loop(0, (lengths.max() + block - 1) // block, fold, (running, logits))


def _by_group(spec: str, per_head: Array, cached: Array) -> Array:
    batch, heads, width = per_head.shape
    grouped = per_head.reshape(batch, cached.shape[1], -1, width)
    return einsum(spec, grouped, cached, cached.dtype).reshape(batch, heads, -1)


def _logits(scores: Scores) -> Array:
    dtype = scores.keys[0].dtype
    if isinstance(scores, DotScores):
        keys, key_scale = scores.keys, scores.key_scale
    else:
        k = scores.shared + einsum("gkr,bgrs->bgks", scores.up, scores.residual, dtype)
        key_scale = None
        if scores.gain is not None:
            key_scale = lax.rsqrt(jnp.mean(k * k, axis=2, keepdims=True) + scores.epsilon)
            k *= scores.gain
        keys = tuple((k * x).astype(dtype) for x in cos_sin(scores.positions * scores.frequencies))
    logits, *others = (
        _by_group("bghw,bgws->bghs", q, k) for q, k in zip(scores.queries, keys, strict=True)
    )
    logits = sum(others, logits)
    if key_scale is not None:
        logits *= jnp.repeat(key_scale[:, :, 0], logits.shape[1] // key_scale.shape[1], axis=1)
    return logits
