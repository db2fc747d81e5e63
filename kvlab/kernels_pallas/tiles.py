"""Arithmetic on tiles that XLA, Mosaic and Triton all lower, and padding to tile sizes."""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kvlab.kernels_pallas.target import is_ampere_or_newer, target_platform

# Finite, so that a row with nothing to attend to gives no NaN.
MASKED = -1e30
# A GPU has an instruction for exp2, and takes about eight for exp.
LOG2_E = math.log2(math.e)


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Left alone, a TPU rounds float32 operands to bf16 and a GPU to TF32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def default_precision_for(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Sets `precision_for` as JAX's default, for kernels that take no precision argument."""
    return jax.default_matmul_precision(precision_for(dtype).name.lower())


def _operand(x: Array, dtype: DTypeLike) -> Array:
    # On a CPU, some layouts of a batched bf16 product fail at run time if the sum is float32.
    return x.astype(dtype).astype(jnp.float32 if target_platform() == "cpu" else dtype)


def _contract(
    axes: tuple[int, int], a: Array, b: Array, dtype: DTypeLike = jnp.float32, fine: bool = False
) -> Array:
    """Multiplies with operands rounded to `dtype`, and sums in float32.

    `fine` asks for more bits than bf16's: TF32 on a GPU, and float32 elsewhere.
    """
    precision: Any = precision_for(jnp.float32 if fine else dtype)
    if is_ampere_or_newer():
        # Full precision would bypass the tensor cores. Three TF32 products keep 21 bits.
        if dtype == jnp.float32:
            precision = lax.DotAlgorithmPreset.TF32_TF32_F32_X3
        elif fine:
            precision = lax.Precision.HIGH
    dtype = jnp.float32 if fine else dtype
    return lax.dot_general(
        _operand(a, dtype),
        _operand(b, dtype),
        (((axes[0],), (axes[1],)), ((), ())),
        precision=precision,
        preferred_element_type=jnp.float32,
    )


dot = functools.partial(_contract, (1, 0))  # a @ b
dot_nt = functools.partial(_contract, (1, 1))  # a @ b.T
dot_tn = functools.partial(_contract, (0, 0))  # a.T @ b


def einsum(spec: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """The batched counterpart of `dot`, for XLA paths."""
    return jnp.einsum(
        spec,
        _operand(a, dtype),
        _operand(b, dtype),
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


def cos_sin(angle: Array) -> tuple[Array, Array]:
    """Within 1e-6 for float32 angles up to 1e4, and far finer than their spacing beyond.

    XLA's own are scalar library calls on a CPU, which it repeats for every head.
    """
    turns = jnp.floor(angle * (0.5 / math.pi) + 0.5)
    coarse = 6.28125  # 2 pi to 8 bits, so that its multiples are exact (Cody and Waite)
    x = (angle - turns * coarse) - turns * (2 * math.pi - coarse)

    def taylor(first_power: int) -> Array:
        total = jnp.zeros_like(x)
        for n in reversed(range(10)):
            total = total * (x * x) + (-1) ** n / math.factorial(2 * n + first_power)
        return total

    return taylor(0), x * taylor(1)


def power_of_two(size: int, at_least: int = 16) -> int:
    """The tile size that holds `size`. Triton multiplies nothing smaller than 16."""
    return max(at_least, 1 << (size - 1).bit_length())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: Array, axis: int, size: int, **mode: Any) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, **mode)
