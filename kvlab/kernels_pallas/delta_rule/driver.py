"""The interface through which a back end runs the per-chunk functions in `tile`."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
from jax import Array

Tiles = Any  # a pytree of arrays shaped [sequence, chunk, rows, columns]
Stage = Literal["pair", "solve", "solve_backward", "decay_backward"]


class Driver(Protocol):
    """A back end's tile sizes, its parallel map over chunks, and its sequential scan."""

    def chunk_size(self, row_bytes: int) -> int:
        """Returns the number of tokens per chunk, which is a power of two."""

    def padded_width(self, width: int) -> int:
        """Returns the size to which a key or value axis must be padded."""

    def value_block(self, column_bytes: int, width: int) -> int:
        """Returns how many of the state's value columns the backward pass can hold at once."""

    def map(
        self, stage: Stage, function: Callable[..., Tiles], tiles: Tiles, columns: Tiles = ()
    ) -> Tiles:
        """Calls function(*tiles, *columns) for every chunk, in any order.

        A back end may split the last axis of `columns`, and lay the parts' outputs side by side.
        """

    def scan(
        self,
        function: Callable[[Array, Tiles, Array], tuple[Array, Tiles]],
        state: Array,
        tiles: Tiles,
        values: Array,
        reverse: bool = False,
    ) -> tuple[Array, Tiles]:
        """Carries each sequence's state through its chunks.

        The last axis of the state, of `values` and of every output is the value axis. Its
        columns do not interact, so a back end may split it.
        """


def map_shapes(function: Callable[..., Tiles], *tiles: Tiles) -> Tiles:
    return jax.eval_shape(jax.vmap(jax.vmap(function)), *tiles)


def scan_shapes(function: Callable[..., Tiles], state: Array, *tiles: Tiles) -> Tiles:
    def outputs(state: Array, *tiles: Tiles) -> Tiles:
        return jax.vmap(lambda *chunk: function(state, *chunk)[1])(*tiles)

    stacked = jax.eval_shape(jax.vmap(outputs), state, *tiles)
    return jax.ShapeDtypeStruct(state.shape, state.dtype), stacked


def load(refs: Tiles, index: Any = ...) -> Tiles:
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: Tiles, tiles: Tiles, index: Any = ...) -> None:
    for ref, tile in zip(jax.tree.leaves(refs), jax.tree.leaves(tiles), strict=True):
        ref[index] = tile
