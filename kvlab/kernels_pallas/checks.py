"""Compares an implementation with its reference, on the device at hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.kernels_pallas.backend import Implementation
from kvlab.kernels_pallas.cases import Case

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02}  # of `relative_error`


def error_against_reference(case: Case, implementation: Implementation | None) -> float:
    """Runs the case, and the reference on the same inputs in float32."""
    return prepare_check(case, implementation)()


def prepare_check(case: Case, implementation: Implementation | None) -> Callable[[], float]:
    """Traces a check under this thread's JAX contexts, and returns a function that runs it.

    Any thread may call that function, which compiles both sides and returns the relative error.
    """
    inputs = jax.jit(case.inputs)()
    wide = jax.tree.map(lambda x: x.astype("float32") if x.dtype == jnp.bfloat16 else x, inputs)
    tested = jax.jit(functools.partial(case.run, implementation)).lower(*inputs)
    reference = jax.jit(functools.partial(case.run, "reference")).lower(*wide)
    return lambda: relative_error(tested.compile()(*inputs), reference.compile()(*wide))


def relative_error(found: Any, expected: Any) -> float:
    """Returns the largest relative RMS error over two trees of arrays, or NaN if either has one."""
    errors = jax.tree.map(_relative_rms, jax.tree.leaves(found), jax.tree.leaves(expected))
    return float(np.max(errors))


@jax.jit
def _relative_rms(found: jax.Array, expected: jax.Array) -> jax.Array:
    found, expected = found.astype(jnp.float32).ravel(), expected.astype(jnp.float32).ravel()
    return jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected)
