"""The chunkwise delta rule as Pallas TPU kernels: a grid step per chunk, with the state in VMEM."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvlab.kernels_pallas.blocks import TPU
from kvlab.kernels_pallas.delta_rule import chunked
from kvlab.kernels_pallas.delta_rule.driver import (
    Stage,
    Tiles,
    load,
    map_shapes,
    scan_shapes,
    store,
)


def run(*inputs: Any, interpret: bool) -> tuple[Array, Array]:
    """Runs the chunkwise delta rule on a TPU, with the arguments of `reference.run`."""
    return chunked.run(TpuDriver(interpret), *inputs)


@dataclass(frozen=True)
class TpuDriver:
    interpret: bool

    def chunk_size(self, row_bytes: int) -> int:
        return TPU.delta_chunk

    def padded_width(self, width: int) -> int:
        return width

    def value_block(self, column_bytes: int, width: int) -> int:
        return width

    def map(
        self, stage: Stage, function: Callable[..., Tiles], tiles: Tiles, columns: Tiles = ()
    ) -> Tiles:
        def kernel(inputs: Tiles, outputs: Tiles) -> None:
            store(outputs, function(*load(inputs)))

        tiles = (*tiles, *columns)
        shapes = map_shapes(function, *tiles)
        return pl.pallas_call(
            kernel,
            out_shape=[shapes],
            grid=jax.tree.leaves(tiles)[0].shape[:2],
            in_specs=[_chunk_specs(tiles)],
            out_specs=[_chunk_specs(shapes)],
            **self._options(chunk_axis="parallel", name=f"delta_rule_{stage}"),
        )(tiles)[0]

    def scan(
        self,
        function: Callable[[Array, Tiles, Array], tuple[Array, Tiles]],
        state: Array,
        tiles: Tiles,
        values: Array,
        reverse: bool = False,
    ) -> tuple[Array, Tiles]:
        def kernel(initial: Any, inputs: Tiles, carried: Any, outputs: Tiles) -> None:
            # An output block stays in VMEM while its index is unchanged.
            @pl.when(pl.program_id(1) == 0)
            def _() -> None:
                carried[...] = initial[...]

            carried[...], results = function(carried[...], *load(inputs))
            store(outputs, results)

        shapes = scan_shapes(function, state, tiles, values)
        state_spec = pl.BlockSpec((None, *state.shape[1:]), lambda sequence, _: (sequence, 0, 0))
        return pl.pallas_call(
            kernel,
            out_shape=shapes,
            grid=values.shape[:2],
            in_specs=[state_spec, _chunk_specs((tiles, values), reverse)],
            out_specs=(state_spec, _chunk_specs(shapes[1], reverse)),
            input_output_aliases={0: 0},
            **self._options(chunk_axis="arbitrary", name="delta_rule_scan"),
        )(state, (tiles, values))

    def _options(self, chunk_axis: Any, name: str) -> dict[str, Any]:
        return {
            "compiler_params": pltpu.CompilerParams(dimension_semantics=("parallel", chunk_axis)),
            "interpret": self.interpret and pltpu.InterpretParams(detect_races=True),
            "name": name,
        }


def _chunk_specs(tiles: Tiles, reverse: bool = False) -> Tiles:
    def spec(x: Array) -> pl.BlockSpec:
        last = x.shape[1] - 1
        return pl.BlockSpec(
            (None, None, *x.shape[2:]),
            lambda sequence, step: (sequence, last - step if reverse else step, 0, 0),
        )

    return jax.tree.map(spec, tiles)
