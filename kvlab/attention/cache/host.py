"""A `SlotCache` whose slots are NumPy arrays on the host, and copying parts of it to the device.

Its lengths and exact tokens stay on the device.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kvlab.attention.cache.slots import SlotCache
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import per_row_axes, sharding_of


def is_on_host(layer: Any) -> bool:
    return isinstance(layer, SlotCache) and isinstance(layer.positions, np.ndarray)


def slot_arrays(layer: SlotCache) -> tuple[Any, ...]:
    """Returns all that has a slot axis."""
    return layer.parts, layer.positions, layer.stats


def to_host(layer: SlotCache) -> SlotCache:
    return layer if is_on_host(layer) else _mapped(layer, lambda x: np.array(fetch(x)))


def resized(layer: SlotCache, capacity: int) -> SlotCache:
    return _mapped(layer, lambda x: copy_of(x, 0, capacity))


def block(layer: SlotCache, start: int, size: int, mesh: Mesh | None) -> SlotCache:
    """Starts copying consecutive slots to the device. Its lengths are still the whole layer's."""
    return _mapped(layer, lambda x: to_device(copy_of(x, start, size), mesh))


def gathered(layer: SlotCache, order: np.ndarray, mesh: Mesh | None) -> SlotCache:
    """Like `block`, for the slots that a [batch, group, n] array lists."""

    def gather(x: np.ndarray) -> jax.Array:
        taken = np.empty((*x.shape[:3], order.shape[2]), x.dtype)
        for row, group in np.ndindex(x.shape[:2]):
            slots = order[row, group * order.shape[1] // x.shape[1]]
            np.take(x[row, group], slots, axis=1, out=taken[row, group], mode="clip")
        return to_device(taken, mesh)

    return _mapped(layer, gather)


def write(arrays: Any, pieces: Any, starts: np.ndarray) -> None:
    """Copies pieces from the device into host arrays, from each row's own start on."""
    for x, piece in zip(*map(jax.tree.leaves, (arrays, pieces)), strict=True):
        for row, new, start in zip(x, fetch(piece), starts, strict=True):
            target = row[..., start : start + new.shape[-1]]
            target[...] = new[..., : target.shape[-1]]


def to_device(x: np.ndarray, mesh: Mesh | None) -> jax.Array:
    if mesh is None:
        return jax.device_put(x)
    sharding = sharding_of(x.shape, per_row_axes(x), mesh)  # type: ignore[arg-type]
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def copy_of(x: np.ndarray, start: int, size: int) -> np.ndarray:
    """Returns `size` slots from `start` on, with zeros past the end."""
    copy, piece = np.zeros((*x.shape[:3], size), x.dtype), x[..., start : start + size]
    copy[..., : piece.shape[3]] = piece
    return copy


def _mapped(layer: SlotCache, function: Callable[[Any], Any]) -> SlotCache:
    parts, positions, stats = jax.tree.map(function, slot_arrays(layer))
    return replace(layer, parts=parts, positions=positions, stats=stats)
