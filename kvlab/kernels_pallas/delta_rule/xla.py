"""The chunkwise delta rule's loops over chunks, as `jax.vmap` and `lax.scan`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.delta_rule.driver import Stage, Tiles


@dataclass(frozen=True)
class XlaDriver:
    def chunk_size(self, row_bytes: int) -> int:
        return xla_blocks().delta_chunk

    def padded_width(self, width: int) -> int:
        return width

    def value_block(self, column_bytes: int, width: int) -> int:
        return width

    def map(
        self, stage: Stage, function: Callable[..., Tiles], tiles: Tiles, columns: Tiles = ()
    ) -> Tiles:
        return jax.vmap(jax.vmap(function))(*tiles, *columns)

    def scan(
        self,
        function: Callable[[Array, Tiles, Array], tuple[Array, Tiles]],
        state: Array,
        tiles: Tiles,
        values: Array,
        reverse: bool = False,
    ) -> tuple[Array, Tiles]:
        def sequence(state: Array, *chunks: Tiles) -> tuple[Array, Tiles]:
            return lax.scan(lambda state, x: function(state, *x), state, chunks, reverse=reverse)

        return jax.vmap(sequence)(state, tiles, values)
