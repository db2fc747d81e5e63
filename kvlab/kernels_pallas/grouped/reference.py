"""The reference grouped product, which multiplies masked copies of all rows by every matrix."""

import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.products import einsum


def multiply(x: Array, weights: Array, sizes: Array) -> Array:
    ends, row = jnp.cumsum(sizes)[:, None, None], jnp.arange(len(x))[:, None]
    member = (row >= ends - sizes[:, None, None]) & (row < ends)
    return einsum("gri,gio->ro", jnp.where(member, x, 0), weights, x.dtype).astype(x.dtype)
