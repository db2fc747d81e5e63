"""The chunkwise-parallel delta rule: splits sequences into chunks, and runs both passes.

The arithmetic is in `tile`. A `Driver` supplies the loops, in XLA or in Triton.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.delta_rule import tile
from kvlab.kernels_pallas.padding import pad_to, power_of_two, round_up

Tiles = Any  # a pytree of arrays shaped [sequence, chunk, rows, columns]


@dataclass(frozen=True)
class Driver:
    """A call's tile sizes, its parallel map over chunks and its sequential scan, here in XLA."""

    scale: float
    mild: bool = False  # whether the decay is weak enough for `pair_scores.mild_forward`

    def chunk_size(self, row_bytes: int) -> int:
        """Returns the number of tokens per chunk, which is a power of two."""
        return xla_blocks().delta_chunk

    def padded_width(self, width: int) -> int:
        """Returns the size to which a key or value axis must be padded."""
        return width

    def value_block(self, column_bytes: int, width: int) -> int:
        """Returns how many of the state's value columns the backward pass can hold at once."""
        return width

    def map(self, stage: str, function: Callable, tiles: Tiles, columns: Tiles = ()) -> Tiles:
        """Calls function(*tiles, *columns) for every chunk, in any order.

        A back end may split the last axis of `columns`, and lay the parts' outputs side by side.
        """
        return jax.vmap(jax.vmap(function))(*tiles, *columns)

    def scan(
        self, function: Callable, state: Array, tiles: Tiles, values: Array, reverse: bool = False
    ) -> tuple[Array, Tiles]:
        """Carries each sequence's state through function(state, tiles, values) for each chunk.

        The last axis of the state, of `values` and of every output is the value axis. Its
        columns do not interact, so a back end may split it.
        """

        def sequence(state: Array, *chunks: Tiles) -> tuple[Array, Tiles]:
            return lax.scan(lambda state, x: function(state, *x), state, chunks, reverse=reverse)

        return jax.vmap(sequence)(state, tiles, values)


def run(driver: Driver, inputs: tile.Operands) -> tuple[Array, Array]:
    """Runs the delta rule in chunkwise form, or as one recurrent step for a single token."""
    q, k, v, g, beta, state, document = inputs
    batch, time, heads, key = k.shape
    value, per_channel = v.shape[-1], g.shape[-1] > 1
    key_width, value_width = driver.padded_width(key), driver.padded_width(value)
    largest = driver.chunk_size(max(key_width, value_width) * k.itemsize)
    size = 1 if time == 1 else min(largest, power_of_two(time))
    length = round_up(time, size)

    def tiled(x: Array, width: int) -> Array:
        x = pad_to(pad_to(x, 1, length), 3, width)
        return x.swapaxes(1, 2).reshape(batch * heads, -1, size, width)

    def rows(x: Array) -> Array:
        return tiled(x, 1).swapaxes(2, 3)

    q, k, v = tiled(q, key_width), tiled(k, key_width), tiled(v, value_width)
    g, beta = tiled(g, key_width) if per_channel else rows(g), rows(beta[..., None])
    state = pad_to(pad_to(state, 2, key_width), 3, value_width)
    state = state.reshape(batch * heads, key_width, value_width)
    if time == 1:
        token = jnp.broadcast_arrays(driver.scale * q.astype(g.dtype), k.astype(g.dtype), g, beta)
        state, out = _step(driver, state, tuple(token), v.astype(g.dtype))
    else:
        document = pad_to(document, 1, length, mode="edge").reshape(batch, -1, 1, size)
        incoming = jnp.pad(document[:, :-1, :, -1:], ((0, 0), (1, 0), (0, 0), (0, 0)))
        document = jnp.repeat(document - incoming, heads, axis=0)
        state, out = _chunks(driver, state, tile.Chunk(q, k, g, beta, document), v)
    out = out.reshape(batch, heads, length, value_width).swapaxes(1, 2)[:, :time, :, :value]
    state = state.reshape(batch, heads, key_width, value_width)[..., :key, :value]
    return out.astype(v.dtype), state


def _per_channel(g: Array) -> bool:
    """Returns whether tiled `g` is per channel. A scalar decay is stored as a single row."""
    return g.shape[2] > 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunks(driver: Driver, state: Array, chunks: tile.Chunk, v: Array) -> tuple[Array, Array]:
    return _forward(driver, state, chunks, v, for_backward=False)[0]


def _forward(
    driver: Driver, state: Array, chunks: tile.Chunk, v: Array, for_backward: bool = True
) -> tuple[tuple[Array, Array], Tiles]:
    """Computes every chunk's WY representation in parallel, and then carries the state."""
    q, k, g, beta, document = chunks

    # A kernel's unused outputs are still written, so these two drop them inside it.
    def solve(scores: Array, beta: Array, document: Array) -> Tiles:
        matrices, solved = tile.solve(scores, beta, document, driver.scale, k.dtype)
        return matrices, solved if for_backward else None

    def advance(*inputs: Any) -> Tiles:
        state, (out, *saved) = tile.advance(*inputs)
        return state, (out, saved if for_backward else None)

    pair = functools.partial(tile.pair, scale=driver.scale, mild=driver.mild)
    inputs, whole = (document, q, k, g), 1 if _per_channel(g) else 4
    scores, edges = driver.map("pair", pair, inputs[:whole], inputs[whole:])
    matrices, solved = driver.map("solve", solve, (scores, beta, document))
    transitions = tile.Transition(edges, *matrices)
    state, (out, saved) = driver.scan(advance, state, transitions, v)
    return (state, out), (chunks, transitions, solved, saved)


def _solve_backward(driver: Driver, shared: Tiles, by_value: Tiles) -> Tiles:
    """Runs `tile.solve_backward` over blocks of value columns, so that a wide state fits.

    The blocks' gradients of v are concatenated, and all others are summed.
    """
    *_, key, width = by_value[0].shape
    size = driver.value_block(key * by_value[0].itemsize, width)
    function = functools.partial(tile.solve_backward, scale=driver.scale)
    blocks = zip(*(jnp.split(x, width // size, axis=-1) for x in by_value), strict=True)
    parts = [driver.map("solve_backward", function, (*shared, *block)) for block in blocks]
    d_pairs, d_edges, dv, d_beta = zip(*parts, strict=True)

    def total(terms: Tiles) -> Tiles:
        return jax.tree.map(lambda first, *rest: sum(rest, first), *terms)

    return total(d_pairs), total(d_edges), jnp.concatenate(dv, axis=-1), total(d_beta)


def _backward(driver: Driver, saved: Tiles, cotangents: tuple[Array, Array]) -> Tiles:
    (q, k, g, beta, document), transitions, solved, (errors, states) = saved
    d_state, d_out = cotangents
    d_state, (d_written, d_states) = driver.scan(
        tile.advance_backward, d_state, transitions, d_out, reverse=True
    )
    d_pairs, d_edges, dv, d_beta = _solve_backward(
        driver, (solved, beta, document), (states, errors, d_out, d_written, d_states)
    )
    inputs, whole = (document, d_pairs, g, q, k, d_edges), 2 if _per_channel(g) else 3
    decay_backward = functools.partial(tile.decay_backward, mild=driver.mild)
    dq, dk, dg = driver.map("decay_backward", decay_backward, inputs[:whole], inputs[whole:])
    dg = dg if dg.shape == g.shape else dg.reshape(*g.shape[:3], -1, g.shape[3]).sum(axis=3)
    return d_state, tile.Chunk._make((dq, dk, dg, d_beta, None)), dv


_chunks.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(driver: Driver, state: Array, token: Tiles, v: Array) -> tuple[Array, Array]:
    return driver.scan(tile.step, state, token, v)


def _step_backward(driver: Driver, inputs: Tiles, cotangents: tuple[Array, Array]) -> Tiles:
    return jax.vjp(functools.partial(Driver(driver.scale).scan, tile.step), *inputs)[1](cotangents)


_step.defvjp(lambda driver, *inputs: (_step(driver, *inputs), inputs), _step_backward)
