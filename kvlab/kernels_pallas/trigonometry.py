"""Cosines and sines for rotary embeddings, as polynomials that every back end vectorises."""

import math

import jax.numpy as jnp
from jax import Array


def cos_sin(angle: Array) -> tuple[Array, Array]:
    """Returns the cosine and sine of `angle`, by range reduction and Taylor polynomials.

    The error is within 1e-6 for float32 angles up to 1e4, and far below the angles' own spacing
    beyond. XLA's versions are scalar library calls on a CPU, which it repeats for every head.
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
