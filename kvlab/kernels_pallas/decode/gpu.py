"""Decode attention as a Pallas Triton kernel: each row's filled slots are split among programs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kvlab.kernels_pallas.decode import tile
from kvlab.kernels_pallas.decode.scores import Scores, Values, unchanged, value_parts
from kvlab.kernels_pallas.tiles import iota, pad_to, power_of_two, round_up

_PROGRAMS = 256  # about two for each multiprocessor of an H100
_BLOCK_BYTES = 48 << 10  # of shared memory, for one group of each cached array


def attend(
    scores: Scores, values: Values, lengths: Array, keep_logits: bool, interpret: bool
) -> tuple[tile.Running, Array | None]:
    batch, heads, _ = scores.queries[0].shape
    capacity = scores.keys[0].shape[-1]
    widths = [part.shape[2] for part in value_parts(scores, values)]
    tile_widths = [_tile_size(width) for width in widths]
    slot_bytes = sum(_tile_size(x.shape[2]) * x.itemsize for x in (*scores.keys, *(values or ())))
    block = next((size for size in (64, 32) if size * slot_bytes <= _BLOCK_BYTES), 16)
    rows = min(power_of_two(heads), 32)
    padded_heads = round_up(heads, rows)
    splits = min(pl.cdiv(capacity, block), pl.cdiv(_PROGRAMS, batch * padded_heads // rows))

    def kernel(length: Any, scores: Any, values: Any, running: Any, logits: Any) -> None:
        length, split = length[...], pl.program_id(1)
        these_heads = tile.Heads(pl.program_id(2) * rows, rows, heads)
        scores = scores.map(lambda ref: ref[...], unchanged, unchanged)

        def fold(index: Array, running: tile.Running) -> tile.Running:
            slots = pl.ds(index * block, block)
            filled = index * block + iota((1, block), 1) < length

            def part(ref: Any) -> tile.Part:
                # The cache is never padded; its tiles are, as they load.
                size = _tile_size(ref.shape[1])
                mask = filled & (iota((size, block), 0) < ref.shape[1])

                def load(group: Array | int) -> Array:
                    # Not a constant: JAX 0.10's interpreter fails on a constant index, and 0.12
                    # refuses a constant slice that overhangs.
                    zero = 0 * split
                    tile_ref = ref.at[group + zero, pl.ds(zero, size), slots]
                    return pltriton.load(tile_ref, mask=mask, other=0)

                return tile.Part.of(ref, load)

            tiles = scores.map(unchanged, part, unchanged)
            parts = value_parts(tiles, values and tuple(map(part, values)))
            running, block_logits = tile.update(running, tiles, parts, filled, these_heads)
            if keep_logits:
                mask = jnp.broadcast_to(filled, block_logits.shape)
                pltriton.store(logits.at[:, slots], block_logits, mask=mask)
            return running

        blocks = pl.cdiv(length, block)
        share = pl.cdiv(blocks, splits)
        end = jnp.minimum((split + 1) * share, blocks)
        result = lax.fori_loop(split * share, end, fold, tile.Running.empty((rows,), tile_widths))
        for ref, value in zip(jax.tree.leaves(running), jax.tree.leaves(result), strict=True):
            ref[...] = value

    def per_head(x: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, rows, x.shape[2]), lambda row, _, head: (row, head, 0))

    def per_row(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda row, *_: (row, *[0] * (x.ndim - 1)))

    def whole(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(x.shape, lambda *_: (0, 0, 0))

    def per_split(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, rows, x.shape[3]), lambda *program: (*program, 0))

    scores = scores.map(lambda x: pad_to(_pad(x, 2), 1, padded_heads), unchanged, _pad_weight)
    running = jax.eval_shape(lambda: tile.Running.empty((batch, splits, padded_heads), tile_widths))
    logits = (
        jax.ShapeDtypeStruct((batch, padded_heads, capacity), jnp.float32) if keep_logits else None
    )
    running, logits = pl.pallas_call(
        kernel,
        out_shape=(running, logits),
        grid=(batch, splits, padded_heads // rows),
        in_specs=[
            per_row(lengths),
            scores.map(per_head, per_row, whole),
            jax.tree.map(per_row, values),
        ],
        out_specs=(jax.tree.map(per_split, running), jax.tree.map(per_head, logits)),
        compiler_params=pltriton.CompilerParams(num_warps=8, num_stages=2),
        interpret=interpret,
        name="decode_attention",
    )(lengths, scores, values)
    return _merge(running, heads, widths), None if logits is None else logits[:, :heads]


def _merge(splits: tile.Running, heads: int, widths: list[int]) -> tile.Running:
    splits = jax.tree.map(lambda x: x[:, :, :heads], splits)
    peak = splits.peak.max(axis=1)
    rescale = jnp.exp(splits.peak - peak[:, None])
    sums = [jnp.sum(rescale * x[..., :w], axis=1) for x, w in zip(splits.sums, widths, strict=True)]
    return tile.Running(peak, jnp.sum(rescale * splits.total, axis=1), tuple(sums))


def _tile_size(width: int) -> int:
    return 1 if width == 1 else power_of_two(width)


def _pad(x: Array, axis: int) -> Array:
    return pad_to(x, axis, _tile_size(x.shape[axis]))


def _pad_weight(x: Array) -> Array:
    return _pad(_pad(x, 1), 2)
