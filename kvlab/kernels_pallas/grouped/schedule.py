"""Cuts each group's rows into tiles. An empty group gets none, and so costs nothing."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Schedule(NamedTuple):
    """Each tile's group and row range. Only the first `used` tiles hold rows."""

    group: Array
    start: Array
    end: Array  # of the tile's group
    used: Array


def schedule(sizes: Array, rows: int, tile_rows: int) -> Schedule:
    tiles = (sizes + tile_rows - 1) // tile_rows
    tile_ends, ends = jnp.cumsum(tiles), jnp.cumsum(sizes)
    tile = jnp.arange(min(rows, rows // tile_rows + len(sizes)))
    group = jnp.sum(tile[:, None] >= tile_ends[:-1], axis=1)
    start = (ends - sizes)[group] + (tile - (tile_ends - tiles)[group]) * tile_rows
    return Schedule(group, jnp.minimum(start, rows), ends[group], tile_ends[-1])
