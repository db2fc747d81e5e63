"""Decayed products between the tokens of one chunk, and their gradients.

    qk[i, j] = sum_d q[i, d] k[j, d] exp(g[j + 1, d] + ... + g[i, d])    for i >= j
    kk[i, j] = the same with k[i] in place of q[i]                       for i > j

Writing the exponential as exp(G_i) exp(-G_j), with G the running sum, overflows under strong
decay. Here each exponent is a plain sum of g's, so it is never positive and nothing cancels.
`g` is [chunk, key], or [chunk, 1] for a scalar decay.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kvlab.kernels_pallas.tiles import dot, dot_nt, dot_tn, iota, row_sum


def grid(size: int) -> tuple[Array, Array]:
    return iota((size, size), 0), iota((size, size), 1)


def sum_over(mask: Array, x: Array) -> Array:
    """Row i is the sum of the x[j] where mask[i, j]. A TPU kernel has no cumsum."""
    if x.shape[1] == 1:
        return row_sum(jnp.where(mask, x.T, 0.0))
    return dot(jnp.where(mask, 1.0, 0.0), x)


def levels(size: int) -> int:
    return size.bit_length() - 1


def level_pairs(size: int, level: Array) -> Array:
    """Marks i in an odd block of 2**level tokens and j in the block before it.

    Each pair i > j is marked at exactly one level.
    """
    i, j = grid(size)
    return (((i ^ j) >> level) == 1) & (i > j)


def _to_border(i: Array, j: Array, level: Array) -> Array:
    """Marks the tokens j whose decay lies between i and the border with its partner block."""
    odd = ((i >> level) & 1) == 1
    return ((i >> level) == (j >> level)) & ((odd & (j <= i)) | (~odd & (j > i)))


def _scalar_decay(g: Array) -> Array:
    i, j = grid(g.shape[0])
    return jnp.exp(sum_over(i >= j, jnp.where(i > j, g, 0.0)))


def forward(q: Array, k: Array, g: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    size = q.shape[0]
    i, j = grid(size)
    if g.shape[1] == 1:
        decay = _scalar_decay(g)
        qk, kk = dot_nt(q, k, dtype) * decay, dot_nt(k, k, dtype) * decay
        return jnp.where(i >= j, qk, 0.0), jnp.where(i > j, kk, 0.0)

    def add_level(level: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
        # Across one border the decay splits into a factor for each side.
        decay = jnp.exp(sum_over(_to_border(*grid(size), level), g))
        pairs, keys = level_pairs(size, level), k * decay
        return (
            jnp.where(pairs, dot_nt(q * decay, keys, dtype), scores[0]),
            jnp.where(pairs, dot_nt(keys, keys, dtype), scores[1]),
        )

    diagonal = jnp.where(i == j, row_sum(q * k), 0.0)
    return lax.fori_loop(0, levels(size), add_level, (diagonal, jnp.zeros_like(diagonal)))


def backward(
    q: Array, k: Array, g: Array, d_qk: Array, d_kk: Array, dtype: DTypeLike
) -> tuple[Array, Array, Array]:
    """Gradients of q, k and g."""
    size = q.shape[0]
    i, j = grid(size)

    def products(q: Array, k: Array, d_qk: Array, d_kk: Array) -> tuple[Array, Array]:
        return dot(d_qk, k, dtype), dot_tn(d_qk, q, dtype) + dot(d_kk + d_kk.T, k, dtype)

    if g.shape[1] == 1:
        decay = _scalar_decay(g)
        d_qk, d_kk = jnp.where(i >= j, d_qk * decay, 0.0), jnp.where(i > j, d_kk * decay, 0.0)
        d_exponent = d_qk * dot_nt(q, k, dtype) + d_kk * dot_nt(k, k, dtype)
        dg = row_sum(jnp.where(i > j, sum_over(i <= j, d_exponent), 0.0))
        return *products(q, k, d_qk, d_kk), dg

    def add_level(level: Array, grads: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, j = grid(size)
        decay = jnp.exp(sum_over(_to_border(i, j, level), g))
        pairs = level_pairs(size, level)
        dq, dk = products(
            q * decay, k * decay, jnp.where(pairs, d_qk, 0.0), jnp.where(pairs, d_kk, 0.0)
        )
        dq, dk = dq * decay, dk * decay
        dg = sum_over(_to_border(j, i, level), q * dq + k * dk)
        return grads[0] + dq, grads[1] + dk, grads[2] + dg

    d_diagonal = row_sum(jnp.where(i == j, d_qk, 0.0))
    start = (d_diagonal * k, d_diagonal * q, jnp.zeros_like(g))
    return lax.fori_loop(0, levels(size), add_level, start)
