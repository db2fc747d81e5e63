"""The delta rule's arithmetic on one chunk of one head. Every back end runs these functions.

With G the running sum of g in the chunk, S the incoming state and qk, kk from `pair_scores`:

    X = (I + beta kk)^-1
    E = X (beta V) - X (beta K exp G) S                what each token writes
    O = scale (Q exp G) S + scale qk E
    S_next = exp(G_last) S + (K exp(G_last - G))^T E

`prepare` does all that is free of S, for every chunk at once. `advance` carries S through them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.delta_rule import pair_scores
from kvlab.kernels_pallas.delta_rule.pair_scores import grid, level_pairs, levels, sum_over
from kvlab.kernels_pallas.tiles import dot, dot_nt, dot_tn, row_sum


class Chunk(NamedTuple):
    """A value per token lies in a row: a TPU would pad a column to 128 lanes."""

    q: Array  # [chunk, key]
    k: Array  # [chunk, key]
    v: Array  # [chunk, value]
    g: Array  # [chunk, key], or [1, chunk] for a scalar decay
    beta: Array  # [1, chunk]
    document: Array  # [1, chunk]; 0 continues the incoming state


class Transition(NamedTuple):
    """How a chunk reads and changes the state."""

    erase: Array  # X (beta K exp G)
    read: Array  # scale Q exp G
    mix: Array  # scale qk
    write: Array  # K exp(G_last - G)
    keep: Array  # exp(G_last), as a row


class Solved(NamedTuple):
    """What the backward pass takes over from `prepare`."""

    kk: Array
    inverse: Array  # X


def _unpack(chunk: Chunk) -> tuple[Array, Array, Array, Array, Array]:
    g = chunk.g.T if chunk.g.shape[0] == 1 else chunk.g
    q, k, v = (x.astype(jnp.float32) for x in chunk[:3])
    return q, k, v, g, chunk.beta.T


def _edge_decays(g: Array, document: Array) -> tuple[Array, Array, Array]:
    """Decay from the chunk's start to each token, from each to its end, and over all of it.

    Nothing passes a document's border.
    """
    i, j = grid(g.shape[0])
    last = jnp.max(document, axis=1, keepdims=True)
    return (
        jnp.where(document.T == 0, jnp.exp(sum_over(i >= j, g)), 0.0),
        jnp.where(document.T == last, jnp.exp(sum_over(i < j, g)), 0.0),
        jnp.where(last == 0, jnp.exp(jnp.sum(g, axis=0, keepdims=True)), 0.0),
    )


def _invert(lower: Array) -> Array:
    """(I + lower)^-1, doubling the diagonal blocks. A Neumann series fails on repeated keys."""
    size = lower.shape[0]
    i, j = grid(size)

    def merge(level: Array, inverse: Array) -> Array:
        coupling = jnp.where(level_pairs(size, level), lower, 0.0)
        return inverse - dot(dot(inverse, coupling), inverse)

    blocks_of_two = jnp.where(i == j, 1.0, jnp.where((i ^ j) == 1, -lower, 0.0))
    return lax.fori_loop(1, levels(size), merge, blocks_of_two)


def prepare(chunk: Chunk, scale: float) -> tuple[Transition, Array, Solved]:
    """Returns the transition, X (beta V), and what the backward pass needs."""
    dtype = chunk.v.dtype
    q, k, v, g, beta = _unpack(chunk)
    together = chunk.document.T == chunk.document
    qk, kk = (jnp.where(together, x, 0.0) for x in pair_scores.forward(q, k, g, dtype))
    inverse = _invert(beta * kk)
    since_start, until_end, overall = _edge_decays(g, chunk.document)
    transition = Transition(
        erase=dot(inverse * chunk.beta, k * since_start, dtype).astype(dtype),
        read=(scale * q * since_start).astype(dtype),
        mix=(scale * qk).astype(dtype),
        write=(k * until_end).astype(dtype),
        keep=jnp.broadcast_to(overall, (1, k.shape[1])),
    )
    return transition, dot(inverse * chunk.beta, v, dtype), Solved(kk, inverse)


def advance(
    state: Array, transition: Transition, values: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Returns the next state, then O, and E and S for the backward pass."""
    dtype = transition.read.dtype
    written = values - dot(transition.erase, state, dtype)
    out = dot(transition.read, state, dtype) + dot(transition.mix, written, dtype)
    next_state = transition.keep.T * state + dot_tn(transition.write, written, dtype)
    return next_state, (out.astype(dtype), written.astype(dtype), state.astype(dtype))


def advance_backward(
    d_next: Array, transition: Transition, d_out: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Returns the gradient of the incoming state, then those of E and of the next state."""
    dtype = transition.read.dtype
    d_written = dot_tn(transition.mix, d_out, dtype) + dot(transition.write, d_next, dtype)
    d_state = (
        transition.keep.T * d_next
        + dot_tn(transition.read, d_out, dtype)
        - dot_tn(transition.erase, d_written, dtype)
    )
    return d_state, (d_written.astype(dtype), d_next.astype(dtype))


def transition_gradient(
    state: Array, written: Array, d_out: Array, d_written: Array, d_next: Array
) -> Transition:
    dtype = state.dtype
    return Transition(
        erase=-dot_nt(d_written, state, dtype),
        read=dot_nt(d_out, state, dtype),
        mix=dot_nt(d_out, written, dtype),
        write=dot_nt(written, d_next, dtype),
        keep=row_sum(state.astype(jnp.float32) * d_next).T,
    )


def prepare_backward(
    chunk: Chunk, solved: Solved, written: Array, d: Transition, d_written: Array, scale: float
) -> tuple[Array, Array, Array, Array, Array]:
    """Gradients of the chunk's q, k, v, g and beta."""
    dtype = chunk.v.dtype
    q, k, v, g, beta = _unpack(chunk)
    i, j = grid(q.shape[0])
    together = chunk.document.T == chunk.document

    # E solves (I + beta kk) E = beta V - beta (K exp G) S.
    d_values = dot_tn(solved.inverse, d_written, dtype)
    d_lower = jnp.where(together & (i > j), -dot_nt(d_values, written, dtype), 0.0)
    d_qk = jnp.where(together, scale * d.mix, 0.0)
    dq, dk, dg = pair_scores.backward(q, k, g, d_qk, beta * d_lower, dtype)

    since_start, until_end, overall = _edge_decays(g, chunk.document)
    d_keys = dot_tn(solved.inverse, d.erase, dtype) * since_start
    dq_read, dk_erase, dk_write = scale * d.read * since_start, beta * d_keys, d.write * until_end
    per_decay = row_sum if g.shape[1] == 1 else lambda x: x
    dg += (
        sum_over(i <= j, per_decay(q * dq_read + k * dk_erase))
        + sum_over(i > j, per_decay(k * dk_write))
        + per_decay(d.keep * overall)
    )
    d_beta = row_sum(d_values * v) + row_sum(d_keys * k) + row_sum(d_lower * solved.kk)
    return (
        (dq + dq_read).astype(dtype),
        (dk + dk_erase + dk_write).astype(dtype),
        (beta * d_values).astype(dtype),
        dg.T if chunk.g.shape[0] == 1 else dg,
        d_beta.T,
    )


def step(state: Array, token: tuple[Array, Array, Array, Array], v: Array) -> tuple[Array, Array]:
    """One token, from float32 rows. It is bound by reading the state, so it uses no matmul."""
    q, k, g, beta = token
    state = jnp.exp(g).T * state
    error = v - jnp.sum(k.T * state, axis=0, keepdims=True)
    state = state + (beta * k).T * error
    return state, jnp.sum(q.T * state, axis=0, keepdims=True)
