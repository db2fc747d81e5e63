"""Splits a model into parts that compile by themselves, so that equal layers compile only once."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from flax import nnx

from kvlab.configs.attention import AttentionConfig
from kvlab.parallel.sharding import paced


@dataclass(frozen=True)
class _AnyLayerConfig:
    """Stands in for the configs of layers that differ only in their index, which it withholds."""

    config: AttentionConfig

    def __getattr__(self, name: str) -> Any:
        if name in ("index", "lrkv_ranks"):
            raise LookupError("This program serves several layers, so it has no layer index.")
        return getattr(object.__getattribute__(self, "config"), name)


@dataclass(eq=False)
class _Structure:
    """A module without its arrays. There is one object for each, so `jit` compares it quickly."""

    tree: Any
    needs_index: set[Any] = field(default_factory=set)  # the programs that were found to read it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatModule:
    """A module as a flat pytree, which costs far less to pass to a compiled program."""

    arrays: list[Any]
    structure: _Structure = field(metadata={"static": True})

    @property
    def module(self) -> Any:
        return jax.tree.unflatten(self.structure.tree, self.arrays)


class Layer(NamedTuple):
    """One block, both as itself and as any layer of its kind."""

    own: FlatModule
    anonymous: FlatModule

    def run(self, program: Callable[..., Any], static: Any, *arguments: Any) -> Any:
        """Calls `program(part, static, *arguments)`, which is compiled once for equal layers.

        A user's variant or policy may read its layer's index. Tracing then fails without it, and
        the program is compiled for each layer.
        """
        return _run(self, self.anonymous.structure.needs_index, program, static, *arguments)


def run_together(layers: Sequence[Layer], program: Any, static: Any, *arguments: Any) -> Any:
    """Like `Layer.run`, for a program that takes a tuple of equal layers."""
    needs_index = layers[0].anonymous.structure.needs_index
    return _run([*zip(*layers, strict=True)], needs_index, program, static, *arguments)


def _run(parts: Any, needs_index: set[Any], program: Any, static: Any, *arguments: Any) -> Any:
    own, anonymous = parts
    if (program, static) not in needs_index:
        try:
            return paced(program(anonymous, static, *arguments))
        except jax.errors.JaxRuntimeError:
            raise
        except Exception:  # any other cause is raised again below
            pass
    result = program(own, static, *arguments)
    needs_index.add((program, static))
    return paced(result)


class SplitModel(NamedTuple):
    model: Any
    ends: FlatModule  # all but the blocks: the embeddings, the final norm and the output head
    layers: list[Layer]

    @property
    def repeated_layers(self) -> int:
        """The number of layers that have the structure of an earlier one."""
        return len(self.layers) - len({x.anonymous.structure for x in self.layers})


def split(model: Any) -> SplitModel:
    if isinstance(model, SplitModel):
        return model
    ends, layers = copy.copy(model), []
    vars(ends)["blocks"] = nnx.List()
    for index, block in enumerate(model.blocks):
        arrays, tree = jax.tree.flatten(block)
        layers.append(Layer(*(FlatModule(arrays, x) for x in _block_structures(index, tree))))
    arrays, tree = jax.tree.flatten(ends)
    return SplitModel(model, FlatModule(arrays, _structure(tree)), layers)


_structure = functools.lru_cache(maxsize=1024)(_Structure)


@functools.lru_cache(maxsize=1024)
def _block_structures(index: int, tree: Any) -> tuple[_Structure, _Structure]:
    """`index` only speeds up the look-up, since the structures of all layers hash alike."""
    block = jax.tree.unflatten(tree, range(tree.num_leaves))
    vars(block.attention)["config"] = _AnyLayerConfig(replace(block.attention.config, index=0))
    return _Structure(tree), _structure(jax.tree.structure(block))
