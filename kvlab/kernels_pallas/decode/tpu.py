"""Decode attention as a Pallas TPU kernel: an online softmax with a grid step per KV block."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvlab.kernels_pallas.blocks import LANES, TOO_WIDE, first_fitting, tiled_bytes, tpu_blocks
from kvlab.kernels_pallas.decode import pool, tile
from kvlab.kernels_pallas.decode.quantized import Quantized
from kvlab.kernels_pallas.decode.scores import Scores, Spans, Values, unchanged, value_parts
from kvlab.kernels_pallas.online_softmax import OnlineSoftmax
from kvlab.kernels_pallas.padding import round_up
from kvlab.kernels_pallas.products import iota, load, store


def unsupported(scores: Scores, values: Values, is_pooled: bool = False) -> str | None:
    return None if _block_size(scores, values) else TOO_WIDE


def attend(
    scores: Scores,
    values: Values,
    lengths: Array,
    spans: Spans | None,
    keep_logits: bool,
    interpret: bool,
) -> tuple[OnlineSoftmax, Array | None]:
    batch, heads, _ = scores.queries[0].shape
    capacity = scores.keys[0].shape[-1]
    widths = [part.shape[2] for part in value_parts(scores, values)]
    block = _block_size(*pool.unpooled_shapes(scores, values, spans))
    assert block is not None
    prefetched: tuple[Array, ...] = (lengths,)
    if spans is not None:
        # Blocks are aligned in the pool, so a row starts within its first block. Small ones read
        # less of its neighbours. Its mask and logits are shifted to count from that block's start.
        block = max(min(block, spans.longest // 4) // LANES, 1) * LANES
        offsets = jnp.tile(spans.offsets, batch // len(spans.offsets))
        prefetched = (lengths + offsets % block, offsets % block, offsets // block)
        capacity = round_up(spans.longest + block - math.gcd(spans.alignment, block), block)
        if scores.mask is not None:
            scores = replace(scores, mask=_shifted(scores.mask, -(spans.offsets % block), capacity))

    def kernel(ends: Any, *refs: Any) -> None:
        *in_pool, scores, values, running, logits = refs
        end, start = ends[pl.program_id(0)], pl.program_id(1) * block
        begin = in_pool[0][pl.program_id(0)] if in_pool else 0

        @pl.when(start == 0)
        def _() -> None:
            store(running, OnlineSoftmax.empty((heads,), widths))

        def fold(ragged: bool) -> None:
            slot = start + iota((1, block), 1)
            filled = (slot >= begin) & (slot < end)

            def cleaned(x: Array) -> Array:
                # Unfilled slots may hold anything, and 0 * NaN is NaN. Mosaic cannot mask a
                # single row of bf16.
                x = x.astype(jnp.float32)
                return jnp.where(filled, x, 0) if ragged else x

            def part(ref: Any) -> tile.Loader:
                def load_group(group: Array | int) -> Array | Quantized:
                    x = load(ref, group)
                    if not isinstance(x, Quantized):
                        return cleaned(x).astype(x.dtype) if ragged else x
                    codes = x.unpacked().astype(jnp.float32)
                    return Quantized(codes, *jax.tree.map(cleaned, (x.scale, x.offset)))

                return tile.Loader.of(ref, load_group)

            tiles = scores.map(load, part, unchanged)
            updated, block_logits = tile.update(
                load(running),
                tiles,
                value_parts(tiles, values and tuple(map(part, values))),
                filled,
                tile.Heads(heads, heads),
            )
            store(running, updated)
            if keep_logits:
                logits[...] = block_logits

        # Only blocks at a row's ends are converted and masked before the matrix unit.
        is_whole = (begin <= start) & (start + block <= end)
        pl.when(is_whole)(functools.partial(fold, False))
        pl.when((start < end) & ~is_whole)(functools.partial(fold, True))

    def filled_block(row: Array, step: Array, ends: Any, *_: Any) -> Array:
        # Past a row's end the index stands still, and the pipeline then fetches nothing.
        return jnp.minimum(step, jnp.maximum(ends[row] - 1, 0) // block)

    def per_row(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda row, *_: (row, 0, 0))

    def per_slot(arrays: Any) -> Any:
        def spec(x: Any) -> pl.BlockSpec:
            middle = (0,) * (x.ndim - 2)
            return pl.BlockSpec(
                (None, *x.shape[1:-1], block),
                lambda row, *rest: (row, *middle, filled_block(row, *rest)),
            )

        return jax.tree.map(spec, arrays)

    def pooled(x: Array) -> pl.BlockSpec:
        def index(row: Array, step: Array, ends: Any, _: Any, first_blocks: Any) -> tuple:
            assert spans is not None
            return *pool.place(row, x, spans), 0, first_blocks[row] + filled_block(row, step, ends)

        return pl.BlockSpec((None, 1, x.shape[2], block), index)

    def whole(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(x.shape, lambda *_: (0, 0, 0))

    running = jax.eval_shape(lambda: OnlineSoftmax.empty((batch, heads), widths))
    logits = jax.ShapeDtypeStruct((batch, heads, capacity), jnp.float32) if keep_logits else None
    specs: Any = scores.map(per_row, per_slot, whole), per_slot(values)
    if spans is not None:
        key_specs, value_specs = pool.map_pooled(pooled, scores, values)
        specs = replace(key_specs, queries=specs[0].queries, mask=specs[0].mask), value_specs
    running, logits = pl.pallas_call(
        kernel,
        out_shape=(running, logits),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(prefetched),
            grid=(batch, pl.cdiv(capacity, block)),
            in_specs=specs,
            out_specs=(jax.tree.map(per_row, running), per_slot(logits)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret and pltpu.InterpretParams(detect_races=True),
        name="decode_attention",
    )(*prefetched, scores, values)
    if spans is not None and logits is not None:
        return running, _shifted(logits, spans.offsets % block, spans.longest)
    return running, logits


def _shifted(x: Any, shifts: Array, size: int) -> Array:
    """Returns `size` slots of each row from its KV head's shift on, with 0 beyond the array."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(size, size)])
    by_group = (padded[group :: len(shifts)] for group in range(len(shifts)))
    own = [lax.dynamic_slice_in_dim(y, size + shifts[g], size, -1) for g, y in enumerate(by_group)]
    return jnp.stack(own, axis=1).reshape(*x.shape[:-1], size)


def _block_size(scores: Scores, values: Values) -> int | None:
    """Returns the slots in a block, or None if not even 128 fit."""
    slot_bytes = sum(map(_slot_bytes, (*scores.keys, *(values or ()))))
    limit = max(min(tpu_blocks().decode_slots, tpu_blocks().decode_bytes // slot_bytes), LANES)
    sizes = (min(scores.keys[0].shape[-1], x * LANES) for x in range(limit // LANES, 0, -1))
    return first_fitting(sizes, functools.partial(_vmem_bytes, scores, values))


def _vmem_bytes(scores: Scores, values: Values, block: int) -> int:
    queries: list[Array] = []
    cached: list[Any] = list(values or ())
    weights: list[Array] = []
    scores.map(queries.append, cached.append, weights.append)
    shapes = [(x.shape[1:], x.dtype) for x in queries] + [(x.shape, x.dtype) for x in weights]
    shapes += [((*x.shape[1:3], block), x.dtype) for x in jax.tree.leaves(cached)]
    inputs = sum(tiled_bytes(*shape, itemsize=dtype.itemsize) for shape, dtype in shapes)
    heads, parts = queries[0].shape[1], value_parts(scores, values)
    sums = sum(tiled_bytes(heads, width) for width in (1, 1, *(x.shape[2] for x in parts)))
    logits = tiled_bytes(heads, block)
    # One group of each part at a time is unpacked and masked in float32. Rebuilding keys also
    # holds their angles, cosines and sines.
    groups = [tiled_bytes(x.shape[2], block) for x in cached]
    live = 6 * logits + 3 * sums + sum(groups) + (9 if weights else 3) * max(groups)
    return 2 * (inputs + sums + logits) + live  # the pipeline holds two of each block


def _slot_bytes(x: Any) -> int:
    """Returns the bytes of a slot of this array, with codes as the bf16 that they become."""
    return x.shape[1] * x.shape[2] * (2 if isinstance(x, Quantized) else x.dtype.itemsize)
