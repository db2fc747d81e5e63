"""The chunkwise-parallel delta rule: splits sequences into chunks, and runs both passes.

The arithmetic is in `tile` and `gradients`. A `Driver` supplies each back end's loops.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.delta_rule import gradients, tile
from kvlab.kernels_pallas.delta_rule.driver import Driver, Tiles
from kvlab.kernels_pallas.delta_rule.xla import XlaDriver
from kvlab.kernels_pallas.padding import pad_to, power_of_two, round_up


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
    mild: bool = False,
) -> tuple[Array, Array]:
    """Runs the delta rule in chunkwise form, or as one recurrent step for a single token.

    The arrays are those of `reference.run`. `mild` selects the faster intra-chunk scores of
    `mild_pairs`, which overflow under strong decay. The caller must first check that no chunk's
    total log decay is below -`mild_pairs.LARGEST_LOG_DECAY`.
    """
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
        q, k, g, beta = jnp.broadcast_arrays(scale * q.astype(g.dtype), k.astype(g.dtype), g, beta)
        state, out = _step(driver, state, (q, k, g, beta), v.astype(g.dtype))
    else:
        document = pad_to(document, 1, length, mode="edge").reshape(batch, -1, 1, size)
        incoming = jnp.pad(document[:, :-1, :, -1:], ((0, 0), (1, 0), (0, 0), (0, 0)))
        document = jnp.repeat(document - incoming, heads, axis=0)
        state, out = _chunks(driver, scale, mild, state, tile.Chunk(q, k, g, beta, document), v)
    out = out.reshape(batch, heads, length, value_width).swapaxes(1, 2)[:, :time, :, :value]
    state = state.reshape(batch, heads, key_width, value_width)[..., :key, :value]
    return out.astype(v.dtype), state


def _per_channel(g: Array) -> bool:
    """Returns whether tiled `g` is per channel. A scalar decay is stored as a single row."""
    return g.shape[2] > 1


def _prepare(
    driver: Driver, scale: float, mild: bool, chunks: tile.Chunk, for_backward: bool
) -> tuple[tile.Transition, tile.Solved | None]:
    """Computes every chunk's WY representation in parallel, since none depends on the state."""

    def solve(*inputs: Any) -> Tiles:
        matrices, solved = tile.solve(*inputs, scale=scale, dtype=k.dtype)  # type: ignore[misc]
        return matrices, solved if for_backward else None

    q, k, g, beta, document = chunks
    pair = functools.partial(tile.pair, scale=scale, mild=mild)
    inputs, whole = (document, q, k, g), 1 if _per_channel(g) else 4
    scores, edges = driver.map("pair", pair, inputs[:whole], inputs[whole:])
    matrices, solved = driver.map("solve", solve, (scores, beta, document))
    return tile.Transition(edges, *matrices), solved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _chunks(
    driver: Driver, scale: float, mild: bool, state: Array, chunks: tile.Chunk, v: Array
) -> tuple[Array, Array]:
    # A kernel's unused outputs are still written, so drop them inside it.
    def advance(*inputs: Any) -> tuple[Array, Array]:
        state, (out, _, _) = tile.advance(*inputs)
        return state, out

    transitions, _ = _prepare(driver, scale, mild, chunks, for_backward=False)
    return driver.scan(advance, state, transitions, v)


def _chunks_forward(
    driver: Driver, scale: float, mild: bool, state: Array, chunks: tile.Chunk, v: Array
) -> tuple[tuple[Array, Array], Tiles]:
    transitions, solved = _prepare(driver, scale, mild, chunks, for_backward=True)
    state, (out, errors, states) = driver.scan(tile.advance, state, transitions, v)
    return (state, out), (chunks, transitions, solved, errors, states)


def _solve_backward(driver: Driver, scale: float, shared: Tiles, by_value: Tiles) -> Tiles:
    """Runs `gradients.solve_backward` over blocks of value columns, so that a wide state fits.

    The blocks' gradients of v are concatenated, and all others are summed.
    """
    *_, key, width = by_value[0].shape
    size = driver.value_block(key * by_value[0].itemsize, width)
    function = functools.partial(gradients.solve_backward, scale=scale)
    blocks = zip(*(jnp.split(x, width // size, axis=-1) for x in by_value), strict=True)
    parts = [driver.map("solve_backward", function, (*shared, *block)) for block in blocks]
    d_pairs, d_edges, dv, d_beta = zip(*parts, strict=True)

    def total(terms: Tiles) -> Tiles:
        return jax.tree.map(lambda first, *rest: sum(rest, first), *terms)

    return total(d_pairs), total(d_edges), jnp.concatenate(dv, axis=-1), total(d_beta)


def _chunks_backward(
    driver: Driver, scale: float, mild: bool, saved: Tiles, cotangents: tuple[Array, Array]
) -> tuple[Array, tile.Chunk, Array]:
    (q, k, g, beta, document), transitions, solved, errors, states = saved
    d_state, d_out = cotangents
    d_state, (d_written, d_states) = driver.scan(
        gradients.advance_backward, d_state, transitions, d_out, reverse=True
    )
    d_pairs, d_edges, dv, d_beta = _solve_backward(
        driver, scale, (solved, beta, document), (states, errors, d_out, d_written, d_states)
    )
    inputs, whole = (document, d_pairs, g, q, k, d_edges), 2 if _per_channel(g) else 3
    dq, dk, dg = driver.map(
        "decay_backward",
        functools.partial(gradients.decay_backward, mild=mild),
        inputs[:whole],
        inputs[whole:],
    )
    dg = dg if dg.shape == g.shape else dg.reshape(*g.shape[:3], -1, g.shape[3]).sum(axis=3)
    return d_state, tile.Chunk._make((dq, dk, dg, d_beta, None)), dv


_chunks.defvjp(_chunks_forward, _chunks_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(driver: Driver, state: Array, token: Tiles, v: Array) -> tuple[Array, Array]:
    return driver.scan(tile.step, state, token, v)


def _step_forward(driver: Driver, *inputs: Tiles) -> tuple[tuple[Array, Array], Tiles]:
    return _step(driver, *inputs), inputs


def _step_backward(_: Driver, inputs: Tiles, cotangents: tuple[Array, Array]) -> Tiles:
    return jax.vjp(functools.partial(XlaDriver().scan, tile.step), *inputs)[1](cotangents)


_step.defvjp(_step_forward, _step_backward)
