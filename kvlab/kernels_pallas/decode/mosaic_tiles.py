"""Brings a cached array to a Mosaic GPU program's tensor cores, as bf16 tiles of 64 by 64.

An array whose sides are multiples of 64 streams through an asynchronous pipeline. Any other, such
as a factor of rank 46 or the slots of heads with budgets of their own, goes through registers.
Neither way copies the cache, and quantised codes are expanded a tile at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from kvlab.kernels_pallas import mosaic
from kvlab.kernels_pallas.decode.quantized import Quantized
from kvlab.kernels_pallas.mosaic import TILE, plgpu
from kvlab.kernels_pallas.padding import pad_to, round_up

STRIP = 16  # rows that 128 threads load at once, with 8 slots each


class SlotBlock(NamedTuple):
    """A block of 64 slots. The last one starts early, if it would end past the capacity."""

    number: Array
    first: Array
    length: Array  # of the row

    def is_new(self, column: Array) -> Array:
        """Returns which columns are filled, and not in the block before."""
        slot = self.first + column
        return (slot >= self.number * TILE) & (slot < self.length)

    def of(self, per_slot: Any, *index: Any) -> Any:
        """Returns this block's part of an array that `in_blocks` laid out."""
        return per_slot.at[*index, pl.ds(self.number * TILE, TILE)]


class Scratch(NamedTuple):
    tile: Any
    raw: dict[str, Any]  # by dtype


def stored(part: Any) -> Any:
    return part.codes if isinstance(part, Quantized) else part


def _halves(part: Any) -> int:
    return 2 if isinstance(part, Quantized) and part.bits == 4 else 1


def tile_count(part: Any) -> int:
    return _halves(part) * pl.cdiv(stored(part).shape[2], TILE)


def in_tile_order(x: Array, part: Any) -> Array:
    """Pads and reorders the last axis, the part's channels, as its tiles have them."""
    halves = x.reshape(*x.shape[:-1], _halves(part), -1)
    halves = pad_to(halves, -1, round_up(halves.shape[-1], TILE))
    return halves.reshape(*halves.shape[:-1], -1, TILE).swapaxes(-2, -3).reshape(*x.shape[:-1], -1)


def in_channel_order(x: Array, part: Any) -> Array:
    """Undoes `in_tile_order`."""
    halves = x.reshape(*x.shape[:-1], -1, _halves(part), TILE).swapaxes(-2, -3)
    halves = halves.reshape(*halves.shape[:-2], -1)[..., : stored(part).shape[2]]
    return halves.reshape(*x.shape[:-1], -1)


def in_blocks(x: Array) -> Array:
    """Lays [batch, group, 1, slot] numbers out by `SlotBlock`, so that each block's are aligned."""
    x = pad_to(x[:, :, 0], 2, max(x.shape[3], TILE))
    whole = x.shape[2] // TILE * TILE
    return x if whole == x.shape[2] else jnp.concatenate([x[..., :whole], x[..., -TILE:]], axis=2)


def out_of_blocks(x: Array, capacity: int) -> Array:
    """Undoes `in_blocks` on the last axis."""
    whole = capacity // TILE * TILE
    if whole in (0, capacity):
        return x[..., :capacity]
    return jnp.concatenate([x[..., :whole], x[..., whole - capacity :]], axis=-1)


def prepared(part: Any) -> Any:
    """Returns a part as `tiles` takes it. Only one too small for a single load is copied."""
    x = stored(part)
    x = pad_to(pad_to(x, 2, max(x.shape[2], STRIP)), 3, max(x.shape[3], TILE))
    if not isinstance(part, Quantized):
        return x
    offset = None if part.offset is None else in_blocks(part.offset)
    return replace(part, codes=x, scale=in_blocks(part.scale), offset=offset)


def tiles(
    part: Any, row: Array, group: Array, block: SlotBlock, streamed: Any, scratch: Scratch
) -> Iterator[Any]:
    """Yields a group's tiles of [channel, slot], each valid until the next is asked for.

    `streamed` is the pipeline's copy of the block, or None. Unfilled slots and padding become 0,
    since a weight of 0 would not silence a NaN.
    """
    source = stored(part)
    for first in range(0, source.shape[2], TILE):
        rows = min(source.shape[2] - first, TILE)

        def cleaned(x: Array, rows: int = rows) -> Array:
            channel, column = mosaic.indices((TILE, TILE))
            return jnp.where(block.is_new(column) & (channel < rows), x, 0)

        if streamed is None:
            raw = _through_registers(source.at[row, group], first, rows, block, scratch)
        else:
            raw = streamed.at[pl.ds(first, TILE)]
        if streamed is not None and source.dtype == jnp.bfloat16:

            @pl.when(block.first + TILE > block.length)
            def _(raw: Any = raw) -> None:
                mosaic.put(raw, cleaned(mosaic.read(raw, optimized=True)))

            yield raw
            continue
        for half in range(_halves(part)):
            x = plgpu.load(raw, layout=mosaic.WARPGROUP, optimized=streamed is not None)
            if _halves(part) == 2:
                x = part.joined([(x.astype(jnp.int32) >> 4 * half) & 15])
            x = x.astype(jnp.float32)
            if isinstance(part, Quantized):
                x *= mosaic.by_column(block.of(part.scale, row, group))
                if part.offset is not None:
                    x += mosaic.by_column(block.of(part.offset, row, group))
            yield mosaic.put(scratch.tile, cleaned(x))


def _through_registers(
    source: Any, first: int, rows: int, block: SlotBlock, scratch: Scratch
) -> Any:
    """Copies rows in strips, of which the last overlaps its neighbour. Loads cannot be masked."""
    raw = scratch.raw[source.dtype.name]
    layout = plgpu.Layout.WG_STRIDED((STRIP, TILE), vec_size=math.gcd(source.shape[1], 8))
    starts = [min(start, rows - STRIP) for start in range(0, rows, STRIP)]
    slots = pl.ds(block.first, TILE)
    strips = [source.at[pl.ds(first + start, STRIP), slots] for start in starts]
    loaded = [plgpu.load(strip, layout=layout, optimized=False) for strip in strips]
    for start, x in zip(starts, loaded, strict=True):
        raw[pl.ds(STRIP + start, STRIP)] = x  # a start is negative if there are few rows left
    return raw.at[pl.ds(STRIP, TILE)]
