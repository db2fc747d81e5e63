"""Compares an implementation with its reference, on the device at hand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.kernels_pallas.backend import Implementation
from kvlab.kernels_pallas.cases import Case

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02}  # of `relative_error`


def error_against_reference(case: Case, implementation: Implementation | None) -> float:
    """Runs the case, and the reference on the same inputs in float32."""
    inputs = jax.jit(case.inputs)()
    wide = jax.tree.map(lambda x: x.astype("float32") if x.dtype == jnp.bfloat16 else x, inputs)
    expected = jax.jit(functools.partial(case.run, "reference"))(*wide)
    return relative_error(case.compiled(implementation)(*inputs), expected)


def relative_error(found: Any, expected: Any) -> float:
    """Returns the largest relative RMS error over two trees of arrays, or NaN if either has one."""
    errors = jax.tree.map(_relative_rms, jax.tree.leaves(found), jax.tree.leaves(expected))
    return float(np.max(errors))


@jax.jit
def _relative_rms(found: jax.Array, expected: jax.Array) -> jax.Array:
    found, expected = found.astype(jnp.float32).ravel(), expected.astype(jnp.float32).ravel()
    return jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected)
