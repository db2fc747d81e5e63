"""The intra-chunk scores: decayed query-key and key-key products, and their gradients.

    qk[i, j] = sum_d q[i, d] k[j, d] exp(g[j + 1, d] + ... + g[i, d])    for i >= j
    kk[i, j] = the same with k[i] in place of q[i]                       for i > j

Both are triangles, so one matrix holds them: qk + kk^T.

Writing the exponential as exp(G_i) exp(-G_j), with G the running sum, overflows under strong
decay. Here each exponent is a plain sum of g's, so it is never positive and nothing cancels.
`g` is [chunk, key], or [chunk, 1] for a scalar decay. It comes in base 2, and its gradient
leaves in base e.

A per-channel decay does not factor out of the sum over d, so the chunk is halved recursively. At
each level, the decay between tokens in adjacent blocks splits at the blocks' common border into
two factors of at most 1, and one matrix product gives all of that level's pairs.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kvlab.kernels_pallas.products import dot, dot_nt, dot_tn, iota, row_sum

Gradients = tuple[Array, Array, Array]
MAX_MILD_LOG_DECAY = 80  # over a chunk, in base e
_CENTRE = 2.0**58  # about exp(80 / 2), so that both factors stay far from float32's limits


def grid(size: int) -> tuple[Array, Array]:
    """Returns the row and column indices of a square tile, shaped to broadcast together."""
    return iota((size, 1), 0), iota((1, size), 1)


def sum_over(mask: Array, x: Array, dtype: DTypeLike) -> Array:
    """Returns masked sums: row i adds the x[j] where mask[i, j]. A TPU kernel has no cumsum."""
    if x.shape[1] == 1:
        return row_sum(jnp.where(mask, x.T, 0.0))
    ones = jnp.where(mask, 1.0, 0.0)
    if dtype == jnp.float32:
        return dot(ones, x)
    # Two bf16 terms keep 16 bits. The first is bit-masked, since XLA drops a round-trip cast.
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -(1 << 16), x.dtype)
    return dot(ones, x - high, dtype) + dot(ones, high, dtype)


def levels(size: int) -> int:
    return size.bit_length() - 1


def are_siblings(i: Array, j: Array, level: Array) -> Array:
    """Masks the pairs (i, j) in sibling blocks of 2**level tokens. Each i != j has one level."""
    return (i >> level) == ((j >> level) ^ 1)


def is_odd(i: Array, level: Array) -> Array:
    """Returns whether token i is in the later of two sibling blocks of 2**level tokens."""
    return ((i >> level) & 1) == 1


def to_border(i: Array, j: Array, level: Array) -> Array:
    """Masks the tokens j whose decay applies between token i and its sibling block's border."""
    odd, start = is_odd(i, level), (i >> level) << level
    return (j >= jnp.where(odd, start, i + 1)) & (j <= jnp.where(odd, i, start + (1 << level) - 1))


def _scalar_decay(g: Array, dtype: DTypeLike) -> Array:
    """Returns the symmetric matrix of decays between every two tokens, for a scalar decay."""
    i, j = grid(g.shape[0])
    exponent = sum_over(i >= j, jnp.where(i > j, g, 0.0), dtype)
    return jnp.exp2(exponent + exponent.T)


def _level_operands(q: Array, k: Array, g: Array, level: Array) -> tuple[Array, Array, Array]:
    """Returns one level's two matmul operands, decayed to the block border, and that decay.

    Only the later block needs its queries, so the earlier one's rows compute kk^T.
    """
    i, j = grid(q.shape[0])
    decay = jnp.exp2(sum_over(to_border(i, j, level), g, k.dtype))
    return jnp.where(is_odd(i, level), q, k) * decay, k * decay, decay


def forward(q: Array, k: Array, g: Array) -> Array:
    """Returns one chunk's scores, packed as qk + kk^T."""
    size, dtype = q.shape[0], k.dtype
    i, j = grid(size)
    if g.shape[1] == 1:
        return jnp.where(i >= j, dot_nt(q, k, dtype), dot_nt(k, k, dtype)) * _scalar_decay(g, dtype)

    def add_level(level: Array, scores: Array) -> Array:
        left, right, _ = _level_operands(q, k, g, level)
        return jnp.where(are_siblings(*grid(size), level), dot_nt(left, right, dtype), scores)

    diagonal = jnp.where(i == j, row_sum(q.astype(jnp.float32) * k), 0.0)
    return lax.fori_loop(0, levels(size), add_level, diagonal)


def backward(q: Array, k: Array, g: Array, d_scores: Array, so_far: Gradients) -> Gradients:
    """Adds the scores' contribution to `so_far`, the gradients of q, k and g."""
    size, dtype = q.shape[0], k.dtype
    i, j = grid(size)
    if g.shape[1] == 1:
        d_scores *= _scalar_decay(g, dtype)
        d_qk, d_kk = jnp.where(i >= j, d_scores, 0.0), jnp.where(i > j, d_scores.T, 0.0)
        d_exponent = d_qk * dot_nt(q, k, dtype) + d_kk * dot_nt(k, k, dtype)
        return (
            so_far[0] + dot(d_qk, k, dtype),
            so_far[1] + dot_tn(d_qk, q, dtype) + dot(d_kk + d_kk.T, k, dtype),
            so_far[2] + row_sum(jnp.where(i > j, sum_over(i <= j, d_exponent, dtype), 0.0)),
        )

    def add_level(level: Array, grads: Gradients) -> Gradients:
        i, j = grid(size)
        left, right, decay = _level_operands(q, k, g, level)
        d_level, odd = jnp.where(are_siblings(*grid(size), level), d_scores, 0), is_odd(i, level)
        d_left, d_right = dot(d_level, right, dtype) * decay, dot_tn(d_level, left, dtype) * decay
        dq, dk = jnp.where(odd, d_left, 0.0), jnp.where(odd, d_right, d_left + d_right)
        dg = sum_over(to_border(j, i, level), q * dq + k * dk, dtype)
        return grads[0] + dq, grads[1] + dk, grads[2] + dg

    d_diagonal = row_sum(jnp.where(i == j, d_scores.astype(jnp.float32), 0.0))
    start = (so_far[0] + d_diagonal * k, so_far[1] + d_diagonal * q, so_far[2])
    return lax.fori_loop(0, levels(size), add_level, start)


def _factors(g: Array, k: Array) -> tuple[Array, Array]:
    """Returns exp(G) and exp(-G), scaled in opposite directions to stay within float32's range."""
    i, j = grid(len(g))
    total = sum_over(i >= j, g, k.dtype)
    return _CENTRE * jnp.exp2(total), jnp.exp2(-total) / _CENTRE


def mild_forward(q: Array, k: Array, g: Array) -> Array:
    """Equals `forward`, faster, if the chunk's total log decay is above -`MAX_MILD_LOG_DECAY`.

    Then exp(-G) cannot overflow, and each of the two triangles is a single product.
    """
    (i, j), dtype, (later, earlier) = grid(len(g)), k.dtype, _factors(g, k)
    qk, kk = dot_nt(q * later, k * earlier, dtype), dot_nt(k * earlier, k * later, dtype)
    return jnp.where(i >= j, qk, kk)


def mild_backward(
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
