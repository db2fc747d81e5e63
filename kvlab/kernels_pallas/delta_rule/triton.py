"""The chunkwise delta rule's map and scan over chunks, as Pallas Triton kernels.

The map has a program per chunk, and the scan a program per head and block of value columns.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from kvlab.kernels_pallas.blocks import gpu_blocks, shrunk
from kvlab.kernels_pallas.delta_rule import chunked
from kvlab.kernels_pallas.delta_rule.chunked import Driver, Tiles
from kvlab.kernels_pallas.delta_rule.tile import Operands
from kvlab.kernels_pallas.padding import power_of_two
from kvlab.kernels_pallas.products import load, store

_MAX_STATE_BYTES = 32 << 10  # in a block of the state; a program holds two such blocks


def run(inputs: Operands, scale: float, interpret: bool) -> tuple[Array, Array]:
    return chunked.run(TritonDriver(scale, heads=inputs.q.shape[2], interpret=interpret), inputs)


@dataclass(frozen=True, kw_only=True)
class TritonDriver(Driver):
    """The Triton driver, which keeps tiles in the inputs' own token-major layout.

    That layout is [batch, chunk, row, head, column]. XLA then cancels the transposes into tiles and
    back, and no input or output is copied.
    """

    heads: int
    interpret: bool

    def chunk_size(self, row_bytes: int) -> int:
        return shrunk(gpu_blocks().delta_chunk, row_bytes)

    def padded_width(self, width: int) -> int:
        return power_of_two(width)

    def value_block(self, column_bytes: int, width: int) -> int:
        return min(width, max(_MAX_STATE_BYTES // column_bytes, 16))

    def map(self, stage: str, function: Callable, tiles: Tiles, columns: Tiles = ()) -> Tiles:
        def kernel(inputs: Tiles, outputs: Tiles) -> None:
            store(outputs, function(*load(inputs)))

        sequences, chunks = jax.tree.leaves(tiles)[0].shape[:2]
        table = vars(gpu_blocks())
        parts = pl.cdiv(columns[0].shape[-1], table[f"delta_{stage}_columns"]) if columns else 1

        def resized(tiles: Tiles, factor: float) -> Tiles:
            def one(x: Array) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct((*x.shape[:3], round(x.shape[3] * factor)), x.dtype)

            return jax.tree.map(one, tiles)

        def spec(x: Array, split: bool = False) -> pl.BlockSpec:
            def place(program: Array) -> tuple[Array | int, ...]:
                rest, part = divmod(program, parts)
                rest, head = divmod(rest, self.heads)
                return *divmod(rest, chunks), 0, head, part if split else 0

            shape = (None, None, x.shape[2], None, x.shape[3] // (parts if split else 1))
            return pl.BlockSpec(shape, place)

        split, in_xla = functools.partial(spec, split=True), jax.vmap(jax.vmap(function))
        shapes = resized(jax.eval_shape(in_xla, *tiles, *resized(columns, 1 / parts)), parts)
        (outputs,) = table[f"delta_{stage}"].of(
            kernel,
            f"delta_rule_{stage}",
            interpret=self.interpret,
            out_shape=[jax.eval_shape(self._by_token, shapes)],
            grid=(sequences * chunks * parts,),  # only a grid's first axis may pass 65,535
            in_specs=[(*jax.tree.map(spec, tiles), *jax.tree.map(split, columns))],
            out_specs=[jax.tree.map(split, shapes)],
        )(self._by_token((*tiles, *columns)))
        return self._by_head(outputs)

    def scan(
        self, function: Callable, state: Array, tiles: Tiles, values: Array, reverse: bool = False
    ) -> tuple[Array, Tiles]:
        sequences, chunks, _, width = values.shape
        block = min(width, gpu_blocks().delta_columns)
        parts = width // block

        def kernel(initial: Any, inputs: Tiles, final: Any, outputs: Tiles) -> None:
            def advance(step: Array, state: Array) -> Array:
                chunk = chunks - 1 - step if reverse else step
                state, results = function(state, *load(inputs, chunk))
                store(outputs, results, chunk)
                return state

            final[...] = lax.fori_loop(0, chunks, advance, initial[...])

        def spec(x: Array, split: bool = False) -> pl.BlockSpec:
            def place(program: Array) -> tuple[Array | int, ...]:
                sequence, part = divmod(program, parts)
                row, head = divmod(sequence, self.heads)
                return row, 0, 0, head, part if split else 0

            return pl.BlockSpec((None, *x.shape[1:3], None, block if split else x.shape[3]), place)

        state_spec = pl.BlockSpec(
            (None, state.shape[1], block), lambda program: (program // parts, 0, program % parts)
        )
        split = functools.partial(spec, split=True)
        final, shapes = jax.eval_shape(lambda: Driver.scan(self, function, state, tiles, values))
        state, outputs = gpu_blocks().delta_scan.of(
            kernel,
            "delta_rule_scan",
            interpret=self.interpret,
            out_shape=(final, jax.eval_shape(self._by_token, shapes)),
            grid=(sequences * parts,),
            in_specs=[state_spec, (jax.tree.map(spec, tiles), split(values))],
            out_specs=(state_spec, jax.tree.map(split, shapes)),
            input_output_aliases={0: 0},
        )(state, self._by_token((tiles, values)))
        return state, self._by_head(outputs)

    def _by_token(self, tiles: Tiles) -> Tiles:
        def move(x: Array) -> Array:
            _, chunks, rows, columns = x.shape
            x = x.reshape(-1, self.heads, chunks * rows, columns).swapaxes(1, 2)
            return x.reshape(-1, chunks, rows, self.heads, columns)

        return jax.tree.map(move, tiles)

    def _by_head(self, tiles: Tiles) -> Tiles:
        def move(x: Array) -> Array:
            _, chunks, rows, _, columns = x.shape
            x = x.reshape(-1, chunks * rows, self.heads, columns).swapaxes(1, 2)
            return x.reshape(-1, chunks, rows, columns)

        return jax.tree.map(move, tiles)
