"""Index grids and row sums, in the 2-D forms that XLA, Mosaic and Triton all lower."""

import jax.numpy as jnp
from jax import Array, lax


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def row_sum(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)
