"""The grouped product and its weight gradient as Pallas Triton kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kvlab.kernels_pallas.grouped.schedule import schedule
from kvlab.kernels_pallas.tiles import dot, dot_nt, dot_tn, iota, pad_to, power_of_two, round_up

_BLOCK = 64
_PARAMS = pltriton.CompilerParams(num_warps=4, num_stages=2)


def multiply(x: Array, weights: Array, sizes: Array, transposed: bool, interpret: bool) -> Array:
    rows, inputs = x.shape
    outputs = weights.shape[1 if transposed else 2]
    size = min(power_of_two(rows // len(sizes) + 1), _BLOCK)
    tiles, x = schedule(sizes, rows, size), _padded(x)

    def kernel(group: Any, start: Any, end: Any, x: Any, weights: Any, out: Any) -> None:
        group, start, end = group[...], start[...], end[...]
        these_rows, column = pl.ds(start, size), pl.program_id(1) * _BLOCK

        def add(step: Array, total: Array) -> Array:
            corner = (column, step * _BLOCK) if transposed else (step * _BLOCK, column)
            block = _load_weights(weights, group, corner)
            left = x[these_rows, pl.ds(step * _BLOCK, _BLOCK)]
            return total + (dot_nt if transposed else dot)(left, block, x.dtype)

        steps = (start < end).astype(jnp.int32) * pl.cdiv(inputs, _BLOCK)
        total = lax.fori_loop(0, steps, add, jnp.zeros((size, _BLOCK), jnp.float32))
        place, inside = (these_rows, pl.ds(column, _BLOCK)), start + iota(total.shape, 0) < end
        pltriton.store(out.at[place], total.astype(out.dtype), mask=inside)

    per_tile = pl.BlockSpec((None,), lambda tile, _: (tile,))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), round_up(outputs, _BLOCK)), x.dtype),
        grid=(len(tiles.group), pl.cdiv(outputs, _BLOCK)),
        in_specs=[per_tile] * 3 + [pl.BlockSpec()] * 2,
        compiler_params=_PARAMS,
        interpret=interpret,
        name="grouped_matmul",
    )(tiles.group, tiles.start, tiles.end, x, weights)[:rows, :outputs]


def outer_sums(x: Array, y: Array, sizes: Array, interpret: bool) -> Array:
    """x.T @ y over each group's rows, in float32."""

    def kernel(size: Any, end: Any, x: Any, y: Any, out: Any) -> None:
        size, end = size[...], end[...]

        def add(step: Array, total: Array) -> Array:
            start = end - size + step * _BLOCK
            inside = start + iota(total.shape, 0) < end
            left, right = (jnp.where(inside, z[pl.ds(start, _BLOCK), :], 0) for z in (x, y))
            return total + dot_tn(left, right, x.dtype)

        out[...] = lax.fori_loop(0, pl.cdiv(size, _BLOCK), add, jnp.zeros(out.shape, jnp.float32))

    left, right = _padded(x), _padded(y)
    per_group = pl.BlockSpec((None,), lambda group, *_: (group,))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(sizes), left.shape[1], right.shape[1]), jnp.float32),
        grid=(len(sizes), left.shape[1] // _BLOCK, right.shape[1] // _BLOCK),
        in_specs=[
            per_group,
            per_group,
            pl.BlockSpec((len(left), _BLOCK), lambda _, row, column: (0, row)),
            pl.BlockSpec((len(right), _BLOCK), lambda _, row, column: (0, column)),
        ],
        out_specs=pl.BlockSpec((None, _BLOCK, _BLOCK), lambda *program: program),
        compiler_params=_PARAMS,
        interpret=interpret,
        name="grouped_outer_sums",
    )(sizes, jnp.cumsum(sizes), left, right)[:, : x.shape[1], : y.shape[1]]


def _padded(x: Array) -> Array:
    """So that a tile may start at any row."""
    return pad_to(pad_to(x, 0, len(x) + _BLOCK), 1, round_up(x.shape[1], _BLOCK))


def _load_weights(weights: Any, group: Array, corner: tuple[Array, Array]) -> Array:
    """The weights are too large to pad, so their tiles are masked."""
    row, column = (first + iota((_BLOCK, _BLOCK), axis) for axis, first in enumerate(corner))
    inside = (row < weights.shape[1]) & (column < weights.shape[2])
    tile = weights.at[group, pl.ds(corner[0], _BLOCK), pl.ds(corner[1], _BLOCK)]
    return pltriton.load(tile, mask=inside, other=0)
