"""Runs each implementation on the real device if there is one, and in its interpreter if not."""

import contextlib

import jax
import numpy as np
import pytest

from kvlab.kernels_pallas import interpret
from kvlab.kernels_pallas.backend import has_triton

IMPLEMENTATIONS = ["reference", "xla", "tpu", "gpu"]


def need_triton():
    if not has_triton():
        pytest.skip("this JAX has no Triton back end")


def runnable(implementation):
    if implementation == "gpu":
        need_triton()
    if implementation in ("reference", "xla", jax.default_backend()):
        return contextlib.nullcontext()
    return interpret(implementation)


def assert_close(actual, expected, tolerance, name=""):
    """By relative RMS. A NaN fails."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
    assert error <= tolerance, f"{name}: relative RMS {error:.2e} is over {tolerance:.0e}"
