"""Arithmetic that each device needs in its own form: matrix products, index grids and sines.

Products accumulate in float32, at a stated precision. Grids and row sums keep two axes, which is
the form that XLA, Mosaic and Triton all lower.
"""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kvlab.kernels_pallas.target import is_ampere_or_newer, target_platform


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Returns the matmul precision that keeps operands of `dtype` from being rounded.

    By default, a TPU rounds float32 operands to bf16 and a GPU to TF32.
    """
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def default_precision_for(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Sets `precision_for` as JAX's default, for kernels that take no precision argument."""
    return jax.default_matmul_precision(precision_for(dtype).name.lower())


def operand_dtype(dtype: DTypeLike) -> DTypeLike:
    """Returns the type in which numbers of `dtype` enter a product on the target device."""
    # On a CPU, some layouts of a batched bf16 product fail at run time if the sum is float32.
    return jnp.float32 if target_platform() == "cpu" else dtype


def _operand(x: Array, dtype: DTypeLike) -> Array:
    return x.astype(dtype).astype(operand_dtype(dtype))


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
    """Computes an XLA einsum with operands rounded to `dtype`, accumulating in float32."""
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


def cos_sin(angle: Array) -> tuple[Array, Array]:
    """Returns the cosine and sine of `angle`.

    A CPU takes Taylor polynomials after a range reduction. Their error is within 1e-6 for float32
    angles up to 1e4, and far below the angles' own spacing beyond. XLA's versions are scalar
    library calls there, which it repeats for every head.
    """
    if target_platform() != "cpu":
        return jnp.cos(angle), jnp.sin(angle)
    turns = jnp.floor(angle * (0.5 / math.pi) + 0.5)
    coarse = 6.28125  # 2 pi to 8 bits, so that its multiples are exact (Cody and Waite)
    x = (angle - turns * coarse) - turns * (2 * math.pi - coarse)

    def taylor(first_power: int) -> Array:
        total = jnp.zeros_like(x)
        for n in reversed(range(10)):
            total = total * (x * x) + (-1) ** n / math.factorial(2 * n + first_power)
        return total

    return taylor(0), x * taylor(1)


def load(refs: Any, index: Any = ...) -> Any:
    """Reads the same part of each of a kernel's refs."""
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: Any, arrays: Any, index: Any = ...) -> None:
    for ref, x in zip(jax.tree.leaves(refs), jax.tree.leaves(arrays), strict=True):
        ref[index] = x
