"""Dotted names (`blocks.0.attention.query.kernel`) and checksums for a pytree's arrays."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")
_HOST_CHUNK = 1 << 22  # elements mixed at once, which bounds NumPy's temporary arrays


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def named_arrays(tree: Any) -> dict[str, Any]:
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree)}


def with_arrays(tree: Tree, arrays: Mapping[str, Any]) -> Tree:
    """Returns a copy of `tree` in which every array is taken by name from `arrays`."""
    return jax.tree.map_with_path(lambda path, _: arrays[name_of(path)], tree)


def checksums(arrays: Mapping[str, Any], dtype: str | None = None) -> dict[str, int]:
    """Returns a checksum of each array's bits after rounding to `dtype`, the same on any mesh."""
    on_host = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray)}
    on_device = {name: x for name, x in arrays.items() if name not in on_host}
    sums = jax.device_get(_sums_of_bits(on_device, dtype))
    sums |= {name: _sum_of_bits(x, dtype) for name, x in on_host.items()}
    return {name: int(x) for name, x in sums.items()}


def ordered_checksums(arrays: Mapping[str, Any]) -> dict[str, int]:
    """Returns checksums that, unlike `checksums`, detect swapped values and cancelling changes."""
    on_host = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray)}
    sums = jax.device_get(_ordered_sums({n: x for n, x in arrays.items() if n not in on_host}))
    sums |= {name: _ordered_sum_on_host(x.reshape(-1)) for name, x in on_host.items()}
    return {name: int(x) for name, x in sums.items()}


def _bits(x: Any) -> Any:
    return x.view(f"uint{8 * x.itemsize}")


def _sum_of_bits(x: Any, dtype: str | None) -> Any:
    return _bits(x.astype(dtype or x.dtype)).sum(dtype="uint32")


@functools.partial(jax.jit, static_argnums=1)
def _sums_of_bits(arrays: Mapping[str, jax.Array], dtype: str | None) -> dict[str, jax.Array]:
    return {name: _sum_of_bits(x, dtype) for name, x in arrays.items()}


def _mixed_sum(x: Any, index: Any) -> Any:
    """Sums a hash of each element's bits and index, using MurmurHash3's finaliser."""
    mixed = _bits(x).astype("uint32") + index * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return (mixed ^ (mixed >> 16)).sum(dtype="uint32")


@jax.jit
def _ordered_sums(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    def flat_index(shape: tuple[int, ...]) -> jax.Array:
        """Returns each element's row-major index, in an array of this shape.

        It is built axis by axis, because flattening a sharded array would all-gather it.
        """
        index = jnp.uint32(0)
        for size, along in zip(shape, jnp.indices(shape, jnp.uint32, sparse=True), strict=True):
            index = index * size + along
        return index

    return {name: _mixed_sum(x, flat_index(x.shape)) for name, x in arrays.items()}


def _ordered_sum_on_host(flat: np.ndarray) -> int:
    total = 0
    for start in range(0, flat.size, _HOST_CHUNK):
        chunk = flat[start : start + _HOST_CHUNK]
        total += int(_mixed_sum(chunk, np.arange(start, start + chunk.size).astype(np.uint32)))
    return total % 2**32
