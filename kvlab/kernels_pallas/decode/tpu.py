"""Decode attention as a Pallas TPU kernel: an online softmax with a grid step per KV block."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvlab.kernels_pallas.blocks import LANES, TOO_WIDE, first_fitting, tiled_bytes, tpu_blocks
from kvlab.kernels_pallas.decode import tile
from kvlab.kernels_pallas.decode.quantized import Quantized
from kvlab.kernels_pallas.decode.scores import Scores, Values, unchanged, value_parts
from kvlab.kernels_pallas.online_softmax import OnlineSoftmax
from kvlab.kernels_pallas.products import iota, load, store


def unsupported(scores: Scores, values: Values) -> str | None:
    return None if _block_size(scores, values) else TOO_WIDE


def attend(
    scores: Scores, values: Values, lengths: Array, keep_logits: bool, interpret: bool
) -> tuple[OnlineSoftmax, Array | None]:
    batch, heads, _ = scores.queries[0].shape
    capacity = scores.keys[0].shape[-1]
    widths = [part.shape[2] for part in value_parts(scores, values)]
    block = _block_size(scores, values)
    assert block is not None

    def kernel(lengths: Any, scores: Any, values: Any, running: Any, logits: Any) -> None:
        length, start = lengths[pl.program_id(0)], pl.program_id(1) * block

        @pl.when(start == 0)
        def _() -> None:
            store(running, OnlineSoftmax.empty((heads,), widths))

        def fold(ragged: bool) -> None:
            filled = start + iota((1, block), 1) < length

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

        # Only a row's last block is converted and masked. The rest go straight to the matrix unit.
        pl.when(start + block <= length)(functools.partial(fold, False))
        pl.when((start < length) & (length < start + block))(functools.partial(fold, True))

    def filled_block(row: Array, step: Array, lengths: Any) -> Array:
        # Past a row's end the index stands still, and the pipeline then fetches nothing.
        return jnp.minimum(step, jnp.maximum(lengths[row] - 1, 0) // block)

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

    def whole(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(x.shape, lambda *_: (0, 0, 0))

    running = jax.eval_shape(lambda: OnlineSoftmax.empty((batch, heads), widths))
    logits = jax.ShapeDtypeStruct((batch, heads, capacity), jnp.float32) if keep_logits else None
    return pl.pallas_call(
        kernel,
        out_shape=(running, logits),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, pl.cdiv(capacity, block)),
            in_specs=[scores.map(per_row, per_slot, whole), per_slot(values)],
            out_specs=(jax.tree.map(per_row, running), per_slot(logits)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret and pltpu.InterpretParams(detect_races=True),
        name="decode_attention",
    )(lengths, scores, values)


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
