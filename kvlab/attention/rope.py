"""Rotary positions (Su et al., 2021), pairing channel i with channel i + width / 2."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kvlab.kernels_pallas.tiles import cos_sin


def frequencies(width: int, base: float) -> Float[np.ndarray, " width"]:
    """One per channel. Always float32: bf16 cannot tell position 256 from 257."""
    return np.tile(base ** (-np.arange(0, width, 2) / width), 2).astype(np.float32)


def quarter_turn(x: Array) -> Array:
    """Turns each pair (a, b) into (-b, a)."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([-second, first], axis=-1)


def rotate(
    x: Float[Array, "batch time head width"],
    positions: Int[Array, "batch time"],
    base: float | None,
) -> Float[Array, "batch time head width"]:
    """Applies RoPE. With a base of None, as in a model without it, returns `x`."""
    if base is None:
        return x
    cos, sin = cos_sin(positions[..., None, None] * frequencies(x.shape[-1], base))
    return (x * cos + quarter_turn(x) * sin).astype(x.dtype)
