"""The gated delta rule in chunkwise form, for one chunk of one head. All back ends share it.

Each token multiplies the state by a decay and a generalised Householder matrix, I - beta k k^T. The
WY representation writes a chunk's product of these with one triangular inverse X (the UT
transform), which turns the recurrence into matrix products (Yang et al., arXiv 2412.06464).

With G the cumulative log decay in the chunk, S the incoming state, and qk and kk the decayed
products from `pair_scores`:

    X = (I + beta kk)^-1
    E = X beta (V - (K exp G) S)                       the pseudo-values, U - W S in the paper
    O = scale (Q exp G) S + scale qk E                 inter-chunk plus intra-chunk output
    S_next = exp(G_last) S + (K exp(G_last - G))^T E

`pair` and `solve` do not depend on S, so they run on all chunks in parallel. Only `advance` is
sequential. The backward pass is the three `_backward` functions, in the order of their definition.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kvlab.kernels_pallas.delta_rule import pair_scores
from kvlab.kernels_pallas.delta_rule.pair_scores import (
    Gradients,
    are_siblings,
    grid,
    levels,
    mild_backward,
    sum_over,
)
from kvlab.kernels_pallas.online_softmax import LOG2_E
from kvlab.kernels_pallas.products import dot, dot_nt, dot_tn, row_sum

# exp() of this is already 0 in float32, and unlike -inf it can be multiplied by a mask.
LOWEST_LOG_DECAY = -1e4


class Operands(NamedTuple):
    """What every back end's `run` takes: the arrays of `gated_delta_rule`, 0 at padding."""

    q: Array
    k: Array
    v: Array
    g: Array  # with a channel axis, of size 1 for a scalar decay
    beta: Array
    state: Array
    document: Array  # [batch, time]; 0 continues the initial state


class Chunk(NamedTuple):
    """One chunk's inputs. Per-token scalars are rows, since a TPU pads a column to 128 lanes."""

    q: Array  # [chunk, key]
    k: Array  # [chunk, key]
    g: Array  # [chunk, key], or [1, chunk] for a scalar decay
    beta: Array  # [1, chunk]
    document: Array  # [1, chunk]; 0 continues the incoming state


class Edges(NamedTuple):
    """The decayed keys and queries that connect a chunk to its incoming and outgoing states."""

    recall: Array  # K exp G
    read: Array  # scale Q exp G
    write: Array  # K exp(G_last - G)
    keep: Array  # exp(G_last), as a row


class Transition(NamedTuple):
    """Everything that `advance` needs of a chunk, apart from its values and the state."""

    edges: Edges
    solve: Array  # X beta
    mix: Array  # scale qk


class Solved(NamedTuple):
    """The intermediates of `solve` that the backward pass reuses."""

    kk: Array
    inverse: Array  # X


def log_decays(g: Array) -> Array:
    """Returns the log decays in base 2, clamped from below, with one row per token."""
    return LOG2_E * jnp.maximum(g.T if g.shape[0] == 1 else g, LOWEST_LOG_DECAY)


# These three decays are 0 across a document boundary, which resets the state.


def since_start(g: Array, document: Array, dtype: DTypeLike) -> Array:
    """Returns exp(G), the decay from the chunk's start to each token."""
    i, j = grid(g.shape[0])
    return jnp.where(document.T == 0, jnp.exp2(sum_over(i >= j, g, dtype)), 0.0)


def until_end(g: Array, document: Array, dtype: DTypeLike) -> Array:
    """Returns exp(G_last - G), the decay from each token to the chunk's end."""
    i, j = grid(g.shape[0])
    last = jnp.max(document, axis=1, keepdims=True)
    return jnp.where(document.T == last, jnp.exp2(sum_over(i < j, g, dtype)), 0.0)


def overall(g: Array, document: Array) -> Array:
    """Returns exp(G_last), the decay over the whole chunk."""
    unbroken = jnp.max(document, axis=1, keepdims=True) == 0
    return jnp.where(unbroken, jnp.exp2(jnp.sum(g, axis=0, keepdims=True)), 0.0)


def _invert(lower: Array, dtype: DTypeLike) -> Array:
    """Returns (I + lower)^-1 by block inversion, doubling the diagonal blocks at each step.

    A Neumann series would be numerically unstable when keys repeat.
    """
    size = lower.shape[0]
    i, j = grid(size)

    def merge(level: Array, inverse: Array) -> Array:
        coupling = jnp.where(are_siblings(*grid(size), level), lower, 0.0)
        return inverse - dot(dot(inverse, coupling, dtype, fine=True), inverse, dtype, fine=True)

    blocks_of_two = jnp.where(i == j, 1.0, jnp.where((i ^ j) == 1, -lower, 0.0))
    return lax.fori_loop(1, levels(size), merge, blocks_of_two)


def pair(
    document: Array, q: Array, k: Array, g: Array, scale: float, mild: bool
) -> tuple[Array, Edges]:
    """Returns a chunk's pair scores and `Edges`, which is all the work that reads q and k."""
    dtype, g = k.dtype, log_decays(g)
    keep = jnp.broadcast_to(overall(g, document), (1, k.shape[1]))
    scores = (pair_scores.mild_forward if mild else pair_scores.forward)(q, k, g)
    write = (k * until_end(g, document, dtype)).astype(dtype)
    decay = since_start(g, document, dtype)
    return scores, Edges(
        (k * decay).astype(dtype), (q * (scale * decay)).astype(dtype), write, keep
    )


def solve(
    scores: Array, beta: Array, document: Array, scale: float, dtype: DTypeLike
) -> tuple[tuple[Array, Array], Solved]:
    """Inverts a chunk's triangular system, X = (I + beta kk)^-1, which is the UT transform.

    Returns the two matrices that `advance` needs, (X beta, scale qk), and then the intermediates
    for the backward pass. The module's docstring defines the symbols. `scores` may hold partial
    sums from several blocks of key channels, side by side.
    """
    size = len(scores)
    i, j = grid(size)
    while scores.shape[1] > size:
        scores = jnp.add(*jnp.split(scores, 2, axis=1))
    scores = jnp.where(document.T == document, scores, 0.0)
    mix, kk = jnp.where(i >= j, scale * scores, 0.0).astype(dtype), jnp.where(i > j, scores.T, 0.0)
    inverse = _invert(beta.T * kk, dtype)
    return ((inverse * beta).astype(dtype), mix), Solved(kk, inverse)


def error_of(state: Array, edges: Edges, v: Array) -> Array:
    """Returns V - (K exp G) S: what the incoming state does not yet recall of each value."""
    return v - dot(edges.recall, state, v.dtype)


def advance(
    state: Array, transition: Transition, v: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Advances the state over one chunk.

    Returns the next state, then the output O, and V - (K exp G) S and S for the backward pass.
    """
    dtype, edges = v.dtype, transition.edges
    error = error_of(state, edges, v)
    written = dot(transition.solve, error, dtype)
    out = dot(edges.read, state, dtype) + dot(transition.mix, written, dtype)
    next_state = edges.keep.T * state + dot_tn(edges.write, written, dtype)
    return next_state, (out.astype(dtype), error.astype(dtype), state.astype(dtype))


def step(state: Array, token: tuple[Array, Array, Array, Array], v: Array) -> tuple[Array, Array]:
    """Runs one recurrent step in float32. It is bound by memory bandwidth, so it uses no matmul."""
    q, k, g, beta = token
    state = jnp.exp(g).T * state
    error = v - jnp.sum(k.T * state, axis=0, keepdims=True)
    state = state + (beta * k).T * error
    return state, jnp.sum(q.T * state, axis=0, keepdims=True)


def advance_backward(
    d_next: Array, transition: Transition, d_out: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Backpropagates through one chunk's state update.

    Returns the gradient of the incoming state, then those of the pseudo-values E and the next
    state.
    """
    dtype, edges = d_out.dtype, transition.edges
    d_written = dot_tn(transition.mix, d_out, dtype) + dot(edges.write, d_next, dtype)
    d_error = dot_tn(transition.solve, d_written, dtype)
    d_state = edges.keep.T * d_next + dot_tn(edges.read, d_out, dtype)
    d_state += dot_tn(edges.recall, -d_error, dtype)
    return d_state, (d_written.astype(dtype), d_next.astype(dtype))


def solve_backward(
    solved: Solved,
    beta: Array,
    document: Array,
    state: Array,
    error: Array,
    d_out: Array,
    d_written: Array,
    d_next: Array,
    scale: float,
) -> tuple[Array, Edges, Array, Array]:
    """Backpropagates through the triangular solve, to the pair scores, `Edges`, v and beta.

    This stage holds every sum over the value axis. The gradient of `read` includes the scale.
    """
    dtype = state.dtype
    i, j = grid(error.shape[0])
    together = document.T == document
    d_keep = row_sum(state.astype(jnp.float32) * d_next).T
    written = dot(solved.inverse * beta, error, dtype)

    # E solves (I + beta kk) E = beta error.
    d_right = dot_tn(solved.inverse, d_written, dtype)
    d_lower = jnp.where(together & (i > j), -dot_nt(d_right, written, dtype), 0.0)
    d_beta = row_sum(d_right * error) + row_sum(d_lower * solved.kk)
    dv = (beta.T * d_right).astype(dtype)
    d_qk = jnp.where(together, scale * dot_nt(d_out, written, dtype), 0.0)
    d_pairs = jnp.where(i >= j, d_qk, (beta.T * d_lower).T).astype(dtype)
    d_edges = Edges(
        recall=(-dot_nt(dv, state, dtype)).astype(dtype),
        read=(scale * dot_nt(d_out, state, dtype)).astype(dtype),
        write=dot_nt(written, d_next, dtype).astype(dtype),
        keep=d_keep,
    )
    return d_pairs, d_edges, dv, d_beta.T


def decay_backward(
    document: Array, d_pairs: Array, g: Array, q: Array, k: Array, d: Edges, mild: bool
) -> Gradients:
    """Backpropagates from the pair scores and `Edges` to q, k and g.

    Key channels are independent, except that a scalar decay's gradient sums over them.
    """
    dtype, scalar, (i, j) = k.dtype, g.shape[0] == 1, grid(len(k))
    g, per_decay = log_decays(g), row_sum if scalar else lambda x: x
    dg = per_decay(d.keep * overall(g, document))
    dk_write = d.write * until_end(g, document, dtype)
    dg += sum_over(i > j, per_decay(k * dk_write), dtype)
    decay = since_start(g, document, dtype)
    dq, dk_recall = d.read * decay, d.recall * decay
    dg += sum_over(i <= j, per_decay(q * dq + k * dk_recall), dtype)
    inputs = q, k, g, d_pairs, (dq, dk_recall + dk_write, dg)
    dq, dk, dg = mild_backward(*inputs, document) if mild else pair_scores.backward(*inputs)
    return dq.astype(dtype), dk.astype(dtype), dg.T if scalar else dg
