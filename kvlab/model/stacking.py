"""Stacks runs of equal layers, so that training compiles each run once, as a `lax.scan`.

A stacked model's `blocks` is a dict. Its keys are a layer's index, or a slice such as "1:25:4" for
a block whose arrays hold those layers along a new first axis. Array names thus say what is stacked,
and `relaid` converts any tree of them. Only a training step sees this layout: checkpoints do not.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from kvlab.model.block import Block
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel.sharding import STACKED, weight_shardings

Tree = TypeVar("Tree")
Taps = dict[str, Array]
_LONGEST_PERIOD = 8


class LayerRun(NamedTuple):
    """Consecutive layers in which a period of `period` layers comes `repeats` times."""

    first: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.first + self.period * self.repeats


def runs_of(blocks: Sequence[Block]) -> Iterator[LayerRun]:
    """Divides the layers into runs, each time with the period that saves most compiling."""
    kinds, first = [kind_of(block) for block in blocks], 0

    def longest(period: int) -> LayerRun:
        run = LayerRun(first, period, 1)
        while kinds[run.stop : run.stop + period] == kinds[first : first + period]:
            run = run._replace(repeats=run.repeats + 1)
        return run

    while first < len(kinds):
        candidates = map(longest, range(1, _LONGEST_PERIOD + 1))
        yield (run := max(candidates, key=lambda x: x.period * (x.repeats - 1)))
        first = run.stop


def kind_of(block: Block) -> Any:
    """Returns a value that is equal for layers that differ only in their weights."""
    layer = block.attention
    if not type(layer).__module__.startswith("kvlab."):
        return object()  # a user's variant may depend on its layer's index
    shapes = {name: x.shape for name, x in named_arrays(block).items()}
    return type(layer), dataclasses.replace(layer.config, index=0), shapes


def stacked_shapes(model: Tree) -> Tree:
    """Returns the stacked layout of an abstract decoder."""
    result: Any = jax.tree.map(lambda x: x, model)
    blocks = {}
    for run in runs_of(result.blocks):
        for index in range(run.first, run.first + run.period):
            if run.repeats == 1:
                blocks[str(index)] = result.blocks[index]
            else:
                key = f"{index}:{run.stop}:{run.period}"
                blocks[key] = _repeated(result.blocks[index], run.repeats)
    result.blocks = nnx.data(blocks)
    return result


def _repeated(block: Block, repeats: int) -> Block:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((repeats, *x.shape), x.dtype), block)


def relaid(tree: Any, like: Tree, mesh: Any) -> Tree:
    """Stacks or unstacks a model or an optimiser state into the layout of `like`.

    It consumes `tree` an array at a time, since a device may not hold both layouts at once.
    """
    arrays, wanted = named_arrays(tree), named_arrays(like)
    shardings = weight_shardings(wanted, mesh)

    def replace(old: list[str], new: Mapping[str, Array]) -> None:
        placed = {name: jax.device_put(x, shardings[name]) for name, x in new.items()}
        arrays.update(jax.block_until_ready(placed))
        for name in old:
            arrays.pop(name).delete()

    for name in [x for x in arrays if x not in wanted and STACKED.search(x)]:
        parts = enumerate(_layer_names(name))
        replace([name], {x: _layer_of(arrays[name], n, shardings[x]) for n, x in parts})
    for name in [x for x in wanted if x not in arrays]:
        names = _layer_names(name)
        replace(names, {name: jnp.stack([arrays[x] for x in names])})
    return with_arrays(like, arrays)


@functools.partial(jax.jit, static_argnums=2)
def _layer_of(stacked: Array, index: Array, sharding: Any) -> Array:
    """Takes the index as data, so that one small program serves all layers."""
    return jax.lax.with_sharding_constraint(stacked[index], sharding)


def _layer_names(name: str) -> list[str]:
    before, first, stop, period, after = STACKED.split(name)
    return [f"{before}{index}{after}" for index in range(int(first), int(stop), int(period))]


def scan_layers(
    blocks: Mapping[str, Block], run: Callable[[Block, Array], tuple[Array, Taps]], x: Array
) -> tuple[Array, dict[int, Taps]]:
    """Passes `x` through stacked blocks. Returns the result, and each layer's taps."""

    def run_period(x: Array, period: list[Block]) -> tuple[Array, list[Taps]]:
        found = []
        for block in period:
            x, taps = run(block, x)
            found.append(taps)
        return x, found

    keys = {int(key.partition(":")[0]): key for key in blocks}
    taps: dict[int, Taps] = {}
    while (first := len(taps)) in keys:
        if keys[first].isdecimal():
            x, taps[first] = run(blocks[keys[first]], x)
            continue
        _, stop, period = map(int, keys[first].split(":"))
        with jax.named_scope(f"layers_{first}_to_{stop - 1}"):
            x, found = jax.lax.scan(run_period, x, [blocks[keys[first + i]] for i in range(period)])
        for index in range(first, stop):
            repeat, place = divmod(index - first, period)
            taps[index] = {name: tap[repeat] for name, tap in found[place].items()}
    return x, taps
