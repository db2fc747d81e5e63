"""A pytree's arrays under dotted names, such as `blocks.0.attention.query.kernel`."""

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
