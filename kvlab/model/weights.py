"""A pytree's arrays under dotted names, such as `blocks.0.attention.query.kernel`."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def named_arrays(tree: Any) -> dict[str, Any]:
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree)}


def with_arrays(tree: Tree, arrays: Mapping[str, Any]) -> Tree:
    """A copy of `tree` in which every array is taken from `arrays`."""
    return jax.tree.map_with_path(lambda path, _: arrays[name_of(path)], tree)


def checksums(arrays: Mapping[str, jax.Array], dtype: str | None = None) -> dict[str, int]:
    """Of each array's bits, after rounding to `dtype`. They are the same on any mesh."""
    return {name: int(x) for name, x in jax.device_get(_sums_of_bits(arrays, dtype)).items()}


@functools.partial(jax.jit, static_argnums=1)
def _sums_of_bits(arrays: Mapping[str, jax.Array], dtype: str | None) -> dict[str, jax.Array]:
    rounded = {name: x.astype(dtype or x.dtype) for name, x in arrays.items()}
    return {n: x.view(f"uint{8 * x.itemsize}").sum(dtype="uint32") for n, x in rounded.items()}
