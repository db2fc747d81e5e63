"""A pytree's arrays under dotted names, such as `blocks.0.attention.query.kernel`."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def named_arrays(tree: Any) -> dict[str, Any]:
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree)}


def with_arrays(tree: Tree, arrays: Mapping[str, Any]) -> Tree:
    """A copy of `tree` in which every array is taken from `arrays`."""
    return jax.tree.map_with_path(lambda path, _: arrays[name_of(path)], tree)


def checksums(arrays: Mapping[str, Any], dtype: str | None = None) -> dict[str, int]:
    """Of each array's bits, after rounding to `dtype`. They are the same on any mesh."""
    on_host = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray)}
    on_device = {name: x for name, x in arrays.items() if name not in on_host}
    sums = jax.device_get(_sums_of_bits(on_device, dtype))
    sums |= {name: _sum_of_bits(x, dtype) for name, x in on_host.items()}
    return {name: int(x) for name, x in sums.items()}


def _sum_of_bits(x: Any, dtype: str | None) -> Any:
    x = x.astype(dtype or x.dtype)
    return x.view(f"uint{8 * x.itemsize}").sum(dtype="uint32")


@functools.partial(jax.jit, static_argnums=1)
def _sums_of_bits(arrays: Mapping[str, jax.Array], dtype: str | None) -> dict[str, jax.Array]:
    return {name: _sum_of_bits(x, dtype) for name, x in arrays.items()}
