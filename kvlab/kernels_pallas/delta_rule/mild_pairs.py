"""A fast path for `pair_scores` when the per-channel decay is weak.

If exp(-G) cannot overflow, the decay between two tokens factors as exp(G_i) exp(-G_j), and each
score matrix is a single product.
"""

import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.delta_rule.pair_scores import Gradients, grid, sum_over
from kvlab.kernels_pallas.products import dot, dot_nt
from kvlab.kernels_pallas.tiles import row_sum

LARGEST_LOG_DECAY = 80  # over a chunk, in base e
_CENTRE = 2.0**58  # about exp(80 / 2), so that both factors stay far from float32's limits


def _factors(g: Array, k: Array) -> tuple[Array, Array]:
    """Returns exp(G) and exp(-G), scaled in opposite directions to stay within float32's range."""
    i, j = grid(len(g))
    total = sum_over(i >= j, g, k.dtype)
    return _CENTRE * jnp.exp2(total), jnp.exp2(-total) / _CENTRE


def forward(q: Array, k: Array, g: Array) -> Array:
    (i, j), dtype, (later, earlier) = grid(len(g)), k.dtype, _factors(g, k)
    qk, kk = dot_nt(q * later, k * earlier, dtype), dot_nt(k * earlier, k * later, dtype)
    return jnp.where(i >= j, qk, kk)


def backward(
    q: Array, k: Array, g: Array, d_scores: Array, so_far: Gradients, document: Array
) -> Gradients:
    (i, j), dtype, (later, earlier) = grid(len(g)), k.dtype, _factors(g, k)
    d_qk, d_kk = jnp.where(i > j, d_scores, 0), jnp.where(i > j, d_scores.T, 0)
    dq, dk_later = (later * dot(x, k * earlier, dtype) for x in (d_qk, d_kk))
    dk_earlier = earlier * (dot(d_qk.T, q * later, dtype) + dot(d_kk.T, k * later, dtype))
    # Pairs that lie wholly after a token cancel. Other documents' are left out, to cancel exactly.
    after = (i <= j) & (document.T == document)
    dg = sum_over(after, q * dq + k * (dk_later - dk_earlier), dtype)
    d_diagonal = row_sum(jnp.where(i == j, d_scores.astype(jnp.float32), 0.0))
    dq, dk = dq + d_diagonal * k, dk_later + dk_earlier + d_diagonal * q
    return so_far[0] + dq, so_far[1] + dk, so_far[2] + dg
