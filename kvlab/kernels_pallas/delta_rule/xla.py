"""The chunk loops as `vmap` and `scan`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array, lax

from kvlab.kernels_pallas.backend import target_platform
from kvlab.kernels_pallas.delta_rule.driver import Tiles


@dataclass(frozen=True)
class XlaDriver:
    def chunk_size(self, per_channel: bool) -> int:
        return 16 if target_platform() == "cpu" else 64

    def padded_width(self, width: int) -> int:
        return width

    def map(self, function: Callable[..., Tiles], *tiles: Tiles) -> Tiles:
        return jax.vmap(jax.vmap(function))(*tiles)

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
