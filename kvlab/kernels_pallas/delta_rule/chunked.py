"""Lays sequences out as tiles, and runs the forward and backward passes through a driver."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.delta_rule import tile
from kvlab.kernels_pallas.delta_rule.driver import Driver, Tiles
from kvlab.kernels_pallas.delta_rule.xla import XlaDriver
from kvlab.kernels_pallas.tiles import pad_to, power_of_two, round_up


def run(
    driver: Driver,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    document: Array,
    scale: float,
) -> tuple[Array, Array]:
    """Takes the arguments of `reference.recurrence`."""
    batch, time, heads, key = k.shape
    value, per_channel = v.shape[-1], g.shape[-1] > 1
    key_width, value_width = driver.padded_width(key), driver.padded_width(value)
    size = 1 if time == 1 else min(driver.chunk_size(per_channel), power_of_two(time))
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
        q, k, g, beta = jnp.broadcast_arrays(scale * q.astype(g.dtype), k.astype(g.dtype), g, beta)
        state, out = _step(driver, state, (q, k, g, beta), v.astype(g.dtype))
    else:
        document = pad_to(document, 1, length, mode="edge").reshape(batch, -1, 1, size)
        incoming = jnp.pad(document[:, :-1, :, -1:], ((0, 0), (1, 0), (0, 0), (0, 0)))
        document = jnp.repeat(document - incoming, heads, axis=0)
        state, out = _chunks(driver, scale, state, tile.Chunk(q, k, v, g, beta, document))
    out = out.reshape(batch, heads, length, value_width).swapaxes(1, 2)[:, :time, :, :value]
    state = state.reshape(batch, heads, key_width, value_width)[..., :key, :value]
    return out.astype(v.dtype), state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunks(driver: Driver, scale: float, state: Array, chunks: tile.Chunk) -> tuple[Array, Array]:
    # A kernel's unused outputs are still written, so drop them inside it.
    def advance(*inputs: Any) -> tuple[Array, Array]:
        state, (out, _, _) = tile.advance(*inputs)
        return state, out

    transitions, values = driver.map(lambda chunk: tile.prepare(chunk, scale)[:2], chunks)
    return driver.scan(advance, state, transitions, values)


def _chunks_forward(
    driver: Driver, scale: float, state: Array, chunks: tile.Chunk
) -> tuple[tuple[Array, Array], Tiles]:
    transitions, values, solved = driver.map(functools.partial(tile.prepare, scale=scale), chunks)
    state, (out, written, states) = driver.scan(tile.advance, state, transitions, values)
    return (state, out), (chunks, transitions, solved, written, states)


def _chunks_backward(
    driver: Driver, scale: float, saved: Tiles, cotangents: tuple[Array, Array]
) -> tuple[Array, tile.Chunk]:
    chunks, transitions, solved, written, states = saved
    d_state, d_out = cotangents
    d_state, (d_written, d_states) = driver.scan(
        tile.advance_backward, d_state, transitions, d_out, reverse=True
    )
    # Plain batched matmuls, which XLA does as well as a kernel would.
    d_transitions = XlaDriver().map(
        tile.transition_gradient, states, written, d_out, d_written, d_states
    )
    prepare_backward = functools.partial(tile.prepare_backward, scale=scale)
    gradients = driver.map(prepare_backward, chunks, solved, written, d_transitions, d_written)
    return d_state, tile.Chunk._make((*gradients, None))


_chunks.defvjp(_chunks_forward, _chunks_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(driver: Driver, state: Array, token: Tiles, v: Array) -> tuple[Array, Array]:
    return driver.scan(tile.step, state, token, v)


def _step_forward(driver: Driver, *inputs: Tiles) -> tuple[tuple[Array, Array], Tiles]:
    return _step(driver, *inputs), inputs


def _step_backward(_: Driver, inputs: Tiles, cotangents: tuple[Array, Array]) -> Tiles:
    return jax.vjp(functools.partial(XlaDriver().scan, tile.step), *inputs)[1](cotangents)


_step.defvjp(_step_forward, _step_backward)
