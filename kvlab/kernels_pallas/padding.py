"""Rounds sizes up to tile sizes, and pads arrays to them."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def power_of_two(size: int, at_least: int = 16) -> int:
    """Rounds `size` up to a power of two. The default minimum is Triton's smallest matmul, 16."""
    return max(at_least, 1 << (size - 1).bit_length())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: Array, axis: int, size: int, **mode: Any) -> Array:
    """Pads the end of one axis up to `size`, with zeros unless `mode` says otherwise."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, **mode)
