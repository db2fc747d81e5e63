"""The chunk loops as Pallas Triton kernels: a program per chunk, or per block of values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kvlab.kernels_pallas.delta_rule.driver import Tiles, load, map_shapes, scan_shapes, store
from kvlab.kernels_pallas.tiles import power_of_two

_VALUE_BLOCK = 32


@dataclass(frozen=True)
class GpuDriver:
    interpret: bool

    def chunk_size(self, per_channel: bool) -> int:
        return 32

    def padded_width(self, width: int) -> int:
        return power_of_two(width)

    def map(self, function: Callable[..., Tiles], *tiles: Tiles) -> Tiles:
        def kernel(inputs: Tiles, outputs: Tiles) -> None:
            store(outputs, function(*load(inputs)))

        sequences, chunks = jax.tree.leaves(tiles)[0].shape[:2]

        def spec(x: Array) -> pl.BlockSpec:
            return pl.BlockSpec((None, None, *x.shape[2:]), lambda i: (*divmod(i, chunks), 0, 0))

        shapes = map_shapes(function, *tiles)
        return pl.pallas_call(
            kernel,
            out_shape=[shapes],
            grid=(sequences * chunks,),  # only a grid's first axis may pass 65,535
            in_specs=[jax.tree.map(spec, tiles)],
            out_specs=[jax.tree.map(spec, shapes)],
            compiler_params=pltriton.CompilerParams(num_warps=8, num_stages=1),
            interpret=self.interpret,
            name="delta_rule_map",
        )(tiles)[0]

    def scan(
        self,
        function: Callable[[Array, Tiles, Array], tuple[Array, Tiles]],
        state: Array,
        tiles: Tiles,
        values: Array,
        reverse: bool = False,
    ) -> tuple[Array, Tiles]:
        sequences, chunks, _, width = values.shape
        block = min(width, _VALUE_BLOCK)

        def kernel(initial: Any, inputs: Tiles, final: Any, outputs: Tiles) -> None:
            def advance(step: Array, state: Array) -> Array:
                chunk = chunks - 1 - step if reverse else step
                state, results = function(state, *load(inputs, chunk))
                store(outputs, results, chunk)
                return state

            final[...] = lax.fori_loop(0, chunks, advance, initial[...])

        def whole(x: Array) -> pl.BlockSpec:
            return pl.BlockSpec((None, *x.shape[1:]), lambda sequence, _: (sequence, 0, 0, 0))

        def split(x: Array) -> pl.BlockSpec:
            middle = (0,) * (x.ndim - 2)
            return pl.BlockSpec(
                (None, *x.shape[1:-1], block), lambda sequence, part: (sequence, *middle, part)
            )

        shapes = scan_shapes(function, state, tiles, values)
        return pl.pallas_call(
            kernel,
            out_shape=shapes,
            grid=(sequences, width // block),
            in_specs=[split(state), (jax.tree.map(whole, tiles), split(values))],
            out_specs=jax.tree.map(split, shapes),
            input_output_aliases={0: 0},
            compiler_params=pltriton.CompilerParams(num_warps=8, num_stages=2),
            interpret=self.interpret,
            name="delta_rule_scan",
        )(state, (tiles, values))
