"""Measures how far a kernel's outputs and gradients are from another implementation's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02}  # of `relative_error`


def with_gradients(function: Callable[..., Any], *inputs: Array) -> Any:
    """Returns a function's outputs, and the gradients of half their sum of squares."""
    outputs, pull_back = jax.vjp(function, *inputs)
    return outputs, [x for x in pull_back(outputs) if x.dtype != jax.dtypes.float0]


def widened(arrays: Any) -> Any:
    """Returns a tree of arrays with its 16-bit floats as float32."""
    narrow = (jnp.bfloat16, jnp.float16)
    return jax.tree.map(lambda x: x.astype("float32") if x.dtype in narrow else x, arrays)


def relative_error(found: Any, expected: Any) -> float:
    """Returns the largest relative RMS error over two trees of arrays, or NaN if either has one."""
    errors = _relative_rms(jax.tree.leaves(found), jax.tree.leaves(expected))
    return float(jax.device_get(errors).max())


@jax.jit
def _relative_rms(found: list[Array], expected: list[Array]) -> Array:
    def error(x: Array, y: Array) -> Array:
        x, y = x.astype(jnp.float32).ravel(), y.astype(jnp.float32).ravel()
        agrees = jnp.isinf(y) & (x == y)  # such as an empty row's log-sum-exp
        x, y = jnp.where(agrees, 0, x), jnp.where(agrees, 0, y)
        difference = jnp.linalg.norm(x - y)
        return jnp.where(difference == 0, 0, difference / jnp.linalg.norm(y))

    return jnp.stack(jax.tree.map(error, found, expected))
