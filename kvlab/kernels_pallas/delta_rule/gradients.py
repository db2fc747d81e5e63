"""The chunkwise delta rule's backward pass, in the notation of `tile`.

The three functions run in the order in which they are defined.
"""

import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.delta_rule import mild_pairs, pair_scores, tile
from kvlab.kernels_pallas.delta_rule.pair_scores import Gradients, grid, sum_over
from kvlab.kernels_pallas.delta_rule.tile import Edges, Solved, Transition
from kvlab.kernels_pallas.products import dot, dot_nt, dot_tn
from kvlab.kernels_pallas.tiles import row_sum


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
    g, per_decay = tile.log_decays(g), row_sum if scalar else lambda x: x
    dg = per_decay(d.keep * tile.overall(g, document))
    dk_write = d.write * tile.until_end(g, document, dtype)
    dg += sum_over(i > j, per_decay(k * dk_write), dtype)
    decay = tile.since_start(g, document, dtype)
    dq, dk_recall = d.read * decay, d.recall * decay
    dg += sum_over(i <= j, per_decay(q * dq + k * dk_recall), dtype)
    inputs = q, k, g, d_pairs, (dq, dk_recall + dk_write, dg)
    dq, dk, dg = mild_pairs.backward(*inputs, document) if mild else pair_scores.backward(*inputs)
    return dq.astype(dtype), dk.astype(dtype), dg.T if scalar else dg
