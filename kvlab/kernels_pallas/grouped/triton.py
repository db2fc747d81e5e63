"""The grouped product and its weight gradient as Pallas Triton kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kvlab.kernels_pallas.blocks import gpu_blocks
from kvlab.kernels_pallas.grouped.xla import schedule
from kvlab.kernels_pallas.padding import power_of_two
from kvlab.kernels_pallas.products import dot, dot_nt, dot_tn, iota


def multiply(x: Array, weights: Array, sizes: Array, transposed: bool, interpret: bool) -> Array:
    rows, inputs = x.shape
    outputs = weights.shape[1 if transposed else 2]
    height, width, depth = _tile(x, weights)
    height = min(power_of_two(rows // len(sizes) + 1), height)
    tiles, columns = schedule(sizes, rows, height), pl.cdiv(outputs, width)

    def kernel(group: Any, start: Any, end: Any, x: Any, weights: Any, out: Any) -> None:
        group, start, end = group[...], start[...], end[...]
        these_rows, these_columns = (start, height), (pl.program_id(0) % columns * width, width)

        def add(step: Array, total: Array) -> Array:
            inner = (step * depth, depth)
            left = _load(x, these_rows, inner, end=end)
            if transposed:
                return total + dot_nt(left, _load(weights, group, these_columns, inner), x.dtype)
            return total + dot(left, _load(weights, group, inner, these_columns), x.dtype)

        steps = (start < end).astype(jnp.int32) * pl.cdiv(inputs, depth)
        total = lax.fori_loop(0, steps, add, jnp.zeros((height, width), jnp.float32))
        _store(total, out, these_rows, these_columns, end=end)

    # Programs that run together share a tile of rows, and mostly a group's matrix.
    per_tile = pl.BlockSpec((None,), lambda program: (program // columns,))
    return gpu_blocks().grouped.of(
        kernel,
        "grouped_matmul",
        interpret=interpret,
        out_shape=jax.ShapeDtypeStruct((rows, outputs), x.dtype),
        grid=(len(tiles.group) * columns,),
        in_specs=[per_tile] * 3 + [pl.BlockSpec()] * 2,
    )(tiles.group, tiles.start, tiles.end, x, weights)


def outer_sums(x: Array, y: Array, sizes: Array, dtype: Any, interpret: bool) -> Array:
    """Returns x.T @ y over each group's rows, which is the gradient of the weights."""
    height, width, depth = _tile(x, y)

    def kernel(size: Any, end: Any, x: Any, y: Any, out: Any) -> None:
        size, end = size[...], end[...]
        inputs, outputs = (pl.program_id(1) * height, height), (pl.program_id(0) * width, width)

        def add(step: Array, total: Array) -> Array:
            rows = (end - size + step * depth, depth)
            return total + dot_tn(
                _load(x, rows, inputs, end=end), _load(y, rows, outputs, end=end), x.dtype
            )

        zeros = jnp.zeros((height, width), jnp.float32)
        _store(lax.fori_loop(0, pl.cdiv(size, depth), add, zeros), out, inputs, outputs)

    shape = (len(sizes), x.shape[1], y.shape[1])
    per_group = pl.BlockSpec((None,), lambda *program: program[2:])
    return gpu_blocks().grouped.of(
        kernel,
        "grouped_outer_sums",
        interpret=interpret,
        out_shape=jax.ShapeDtypeStruct(shape, dtype),
        grid=(pl.cdiv(shape[2], width), pl.cdiv(shape[1], height), len(sizes)),
        in_specs=[per_group, per_group, pl.BlockSpec(), pl.BlockSpec()],
        out_specs=pl.BlockSpec((None, *shape[1:]), lambda *program: (program[2], 0, 0)),
    )(sizes, jnp.cumsum(sizes), x, y)


def _tile(*operands: Array) -> tuple[int, int, int]:
    height, width, depth = gpu_blocks().grouped_tile
    return height, width, depth * 2 // max(x.itemsize for x in operands)


def _window(ref: Any, *index: Any, end: Array | None = None) -> tuple[Any, Array]:
    """Returns a tile of `ref`, and a mask of its elements inside the matrix and before row `end`.

    The last two indices are (start, size) pairs.
    """
    *group, rows, columns = index
    row, column = rows[0] + iota((rows[1], 1), 0), columns[0] + iota((1, columns[1]), 1)
    inside = (row < (ref.shape[-2] if end is None else end)) & (column < ref.shape[-1])
    return ref.at[*group, pl.ds(*rows), pl.ds(*columns)], inside


def _load(ref: Any, *index: Any, end: Array | None = None) -> Array:
    window, inside = _window(ref, *index, end=end)
    return pltriton.load(window, mask=inside, other=0)


def _store(x: Array, ref: Any, *index: Any, end: Array | None = None) -> None:
    window, inside = _window(ref, *index, end=end)
    pltriton.store(window, x.astype(ref.dtype), mask=inside)
