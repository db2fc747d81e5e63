"""The grouped product in tiles of rows. `lax.ragged_dot` may multiply every row by every group.

A CPU loops over the tiles, and reads each group's matrix in place. On an accelerator each turn of
such a loop is a small launch that waits for the host, so all tiles go in one batched product.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.padding import pad_to, power_of_two
from kvlab.kernels_pallas.products import dot, dot_nt, dot_tn, einsum

_FETCH_COST = 32  # fetching a group's matrix takes about as long as multiplying this many rows


def reference(x: Array, weights: Array, sizes: Array) -> Array:
    """Multiplies masked copies of all rows by every matrix."""
    ends, row = jnp.cumsum(sizes)[:, None, None], jnp.arange(len(x))[:, None]
    member = (row >= ends - sizes[:, None, None]) & (row < ends)
    return einsum("gri,gio->ro", jnp.where(member, x, 0), weights, x.dtype).astype(x.dtype)


class Schedule(NamedTuple):
    """Each tile's group and row range. Only the first `used` tiles hold rows."""

    group: Array
    start: Array
    end: Array  # of the tile's group
    used: Array


def schedule(sizes: Array, rows: int, tile_rows: int) -> Schedule:
    """Cuts each group's rows into tiles. An empty group gets none, and so costs nothing."""
    tiles = (sizes + tile_rows - 1) // tile_rows
    tile_ends, ends = jnp.cumsum(tiles), jnp.cumsum(sizes)
    tile = jnp.arange(min(rows, rows // tile_rows + len(sizes)))
    group = jnp.sum(tile[:, None] >= tile_ends[:-1], axis=1)
    start = (ends - sizes)[group] + (tile - (tile_ends - tiles)[group]) * tile_rows
    return Schedule(group, jnp.minimum(start, rows), ends[group], tile_ends[-1])


def _tile_rows(rows: int, groups: int) -> int:
    """Returns the rows per tile: enough for most small groups, or else a cost trade-off.

    For large groups, taller tiles fetch the weights less often but multiply more padding.
    """
    mean = rows / groups
    return power_of_two(math.ceil(min(2 * mean, math.sqrt(_FETCH_COST * mean))), at_least=1)


def _batched_tiles(rows: int, sizes: Array) -> tuple[Array, Array]:
    """Returns each tile's group and its rows' indices, which are `rows` where it has no row.

    A tile holds an average group, so there are at most twice as many tiles as groups.
    """
    size = -(-rows // len(sizes))
    tiles = schedule(sizes, rows, size)
    row = tiles.start[:, None] + jnp.arange(size)
    return tiles.group, jnp.where(row < tiles.end[:, None], row, rows)


def _gather(x: Array, row: Array) -> Array:
    return x.at[row].get(mode="fill", fill_value=0)


def multiply(x: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
    if not xla_blocks().loops:
        group, row = _batched_tiles(len(x), sizes)
        spec = "tri,toi->tro" if transposed else "tri,tio->tro"
        parts = einsum(spec, _gather(x, row), weights[group], x.dtype).astype(x.dtype)
        return jnp.zeros((len(x), parts.shape[2]), x.dtype).at[row].set(parts, mode="drop")
    rows, size = len(x), _tile_rows(len(x), len(sizes))
    tiles, x = schedule(sizes, rows, size), pad_to(x, 0, rows + size)

    def add_tile(tile: Array, out: Array) -> Array:
        # What overhangs the group is overwritten by the next tile.
        block = lax.dynamic_slice_in_dim(x, tiles.start[tile], size)
        block = (dot_nt if transposed else dot)(block, weights[tiles.group[tile]], x.dtype)
        return lax.dynamic_update_slice_in_dim(out, block.astype(x.dtype), tiles.start[tile], 0)

    # Not zeros: XLA would allocate every layer's at once, before the first layer runs.
    out = jnp.broadcast_to(x[:, :1], (rows + size, weights.shape[1 if transposed else 2]))
    return lax.fori_loop(0, tiles.used, add_tile, out)[:rows]


def outer_sums(x: Array, y: Array, sizes: Array, dtype: DTypeLike) -> Array:
    """Returns x.T @ y over each group's rows, which is the gradient of the weights."""
    if not xla_blocks().loops:
        group, row = _batched_tiles(len(x), sizes)
        parts = einsum("tri,tro->tio", _gather(x, row), _gather(y, row), x.dtype)
        return jax.ops.segment_sum(parts, group, len(sizes)).astype(dtype)
    rows, size = len(x), _tile_rows(len(x), len(sizes))
    tiles, padded = schedule(sizes, rows, size), [pad_to(z, 0, rows + size) for z in (x, y)]

    def add_tile(tile: Array, out: Array) -> Array:
        start, group = tiles.start[tile], tiles.group[tile]
        inside = start + jnp.arange(size)[:, None] < tiles.end[tile]
        left, right = (
            jnp.where(inside, lax.dynamic_slice_in_dim(z, start, size), 0) for z in padded
        )
        total = out[group] + dot_tn(left, right, x.dtype)
        return lax.dynamic_update_index_in_dim(out, total, group, 0)

    out = jnp.zeros((len(sizes), x.shape[1], y.shape[1]), jnp.float32)
    return lax.fori_loop(0, tiles.used, add_tile, out).astype(dtype)
