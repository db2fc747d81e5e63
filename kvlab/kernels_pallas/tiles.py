"""Arithmetic on tiles that XLA, Mosaic and Triton all lower, and padding to tile sizes."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# Finite, so that a row with nothing to attend to gives no NaN.
MASKED = -1e30


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Left alone, a TPU rounds float32 operands to bf16 and a GPU to TF32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def _contract(axes: tuple[int, int], a: Array, b: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Multiplies with operands rounded to `dtype`, and sums in float32."""
    return lax.dot_general(
        a.astype(dtype),
        b.astype(dtype),
        (((axes[0],), (axes[1],)), ((), ())),
        precision=precision_for(dtype),
        preferred_element_type=jnp.float32,
    )


dot = functools.partial(_contract, (1, 0))  # a @ b
dot_nt = functools.partial(_contract, (1, 1))  # a @ b.T
dot_tn = functools.partial(_contract, (0, 0))  # a.T @ b


def einsum(spec: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """The batched counterpart of `dot`, for XLA paths."""
    return jnp.einsum(
        spec,
        a.astype(dtype),
        b.astype(dtype),
        precision=precision_for(dtype),
        preferred_element_type=jnp.float32,
    )


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def row_sum(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def softmax_block(logits: Array, valid: Array, peak: Array) -> tuple[Array, Array, Array]:
    """One block of an online softmax over the last axis.

    Returns the block's unnormalised weights, the factor that rescales earlier sums, and the
    new running maximum.
    """
    logits = jnp.where(valid, logits, MASKED)
    new_peak = jnp.maximum(peak, jnp.max(lax.stop_gradient(logits), axis=-1, keepdims=True))
    weights = jnp.where(valid, jnp.exp(logits - new_peak), 0.0)
    return weights, jnp.exp(peak - new_peak), new_peak


def power_of_two(size: int, at_least: int = 16) -> int:
    """The tile size that holds `size`. Triton multiplies nothing smaller than 16."""
    return max(at_least, 1 << (size - 1).bit_length())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: Array, axis: int, size: int, **mode: Any) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, **mode)
