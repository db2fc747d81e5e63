"""The delta rule's arithmetic on one chunk of one head. Every back end runs these functions.

With G the running sum of g in the chunk, S the incoming state and qk, kk from `pair_scores`:

    X = (I + beta kk)^-1
    E = X beta (V - (K exp G) S)                       what each token writes
    O = scale (Q exp G) S + scale qk E
    S_next = exp(G_last) S + (K exp(G_last - G))^T E

`pair` and `solve` do all that is free of S, for every chunk at once. `advance` carries S along.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kvlab.kernels_pallas.delta_rule import mild_pairs, pair_scores
from kvlab.kernels_pallas.delta_rule.pair_scores import grid, level_pairs, levels, sum_over
from kvlab.kernels_pallas.online_softmax import LOG2_E
from kvlab.kernels_pallas.products import dot, dot_tn

# exp() of this is already 0 in float32, and unlike -inf it can be multiplied by a mask.
_LOWEST_LOG_DECAY = -1e4


class Chunk(NamedTuple):
    """A value per token lies in a row: a TPU would pad a column to 128 lanes."""

    q: Array  # [chunk, key]
    k: Array  # [chunk, key]
    g: Array  # [chunk, key], or [1, chunk] for a scalar decay
    beta: Array  # [1, chunk]
    document: Array  # [1, chunk]; 0 continues the incoming state


class Edges(NamedTuple):
    """How a chunk meets the states before and after it."""

    recall: Array  # K exp G
    read: Array  # scale Q exp G
    write: Array  # K exp(G_last - G)
    keep: Array  # exp(G_last), as a row


class Transition(NamedTuple):
    edges: Edges
    solve: Array  # X beta
    mix: Array  # scale qk


class Solved(NamedTuple):
    """What the backward pass takes over from `solve`."""

    kk: Array
    inverse: Array  # X


def log_decays(g: Array) -> Array:
    """In base 2, and a row for each token."""
    return LOG2_E * jnp.maximum(g.T if g.shape[0] == 1 else g, _LOWEST_LOG_DECAY)


# Nothing passes a document's border.


def since_start(g: Array, document: Array, dtype: DTypeLike) -> Array:
    i, j = grid(g.shape[0])
    return jnp.where(document.T == 0, jnp.exp2(sum_over(i >= j, g, dtype)), 0.0)


def until_end(g: Array, document: Array, dtype: DTypeLike) -> Array:
    i, j = grid(g.shape[0])
    last = jnp.max(document, axis=1, keepdims=True)
    return jnp.where(document.T == last, jnp.exp2(sum_over(i < j, g, dtype)), 0.0)


def overall(g: Array, document: Array) -> Array:
    unbroken = jnp.max(document, axis=1, keepdims=True) == 0
    return jnp.where(unbroken, jnp.exp2(jnp.sum(g, axis=0, keepdims=True)), 0.0)


def _invert(lower: Array, dtype: DTypeLike) -> Array:
    """(I + lower)^-1, doubling the diagonal blocks. A Neumann series fails on repeated keys."""
    size = lower.shape[0]
    i, j = grid(size)

    def merge(level: Array, inverse: Array) -> Array:
        coupling = jnp.where(level_pairs(size, level), lower, 0.0)
        return inverse - dot(dot(inverse, coupling, dtype, fine=True), inverse, dtype, fine=True)

    blocks_of_two = jnp.where(i == j, 1.0, jnp.where((i ^ j) == 1, -lower, 0.0))
    return lax.fori_loop(1, levels(size), merge, blocks_of_two)


def pair(
    document: Array, q: Array, k: Array, g: Array, scale: float, mild: bool
) -> tuple[Array, Edges]:
    """All that reads the keys: the pair scores, which sum over their channels, and the edges."""
    dtype, g = k.dtype, log_decays(g)
    keep = jnp.broadcast_to(overall(g, document), (1, k.shape[1]))
    scores = (mild_pairs if mild else pair_scores).forward(q, k, g)
    write = (k * until_end(g, document, dtype)).astype(dtype)
    decay = since_start(g, document, dtype)
    return scores, Edges(
        (k * decay).astype(dtype), (q * (scale * decay)).astype(dtype), write, keep
    )


def solve(
    scores: Array, beta: Array, document: Array, scale: float, dtype: DTypeLike
) -> tuple[tuple[Array, Array], Solved]:
    """Returns X beta and scale qk. The scores of several blocks of channels lie side by side."""
    size = len(scores)
    i, j = grid(size)
    while scores.shape[1] > size:
        scores = jnp.add(*jnp.split(scores, 2, axis=1))
    scores = jnp.where(document.T == document, scores, 0.0)
    mix, kk = jnp.where(i >= j, scale * scores, 0.0).astype(dtype), jnp.where(i > j, scores.T, 0.0)
    inverse = _invert(beta.T * kk, dtype)
    return ((inverse * beta).astype(dtype), mix), Solved(kk, inverse)


def advance(
    state: Array, transition: Transition, v: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Returns the next state, then O, and V - (K exp G) S and S for the backward pass."""
    dtype, edges = v.dtype, transition.edges
    error = v - dot(edges.recall, state, dtype)
    written = dot(transition.solve, error, dtype)
    out = dot(edges.read, state, dtype) + dot(transition.mix, written, dtype)
    next_state = edges.keep.T * state + dot_tn(edges.write, written, dtype)
    return next_state, (out.astype(dtype), error.astype(dtype), state.astype(dtype))


def step(state: Array, token: tuple[Array, Array, Array, Array], v: Array) -> tuple[Array, Array]:
    """One token, from float32 rows. It is bound by reading the state, so it uses no matmul."""
    q, k, g, beta = token
    state = jnp.exp(g).T * state
    error = v - jnp.sum(k.T * state, axis=0, keepdims=True)
    state = state + (beta * k).T * error
    return state, jnp.sum(q.T * state, axis=0, keepdims=True)
