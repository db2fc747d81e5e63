"""Runs each implementation on the real device if there is one, and in its interpreter if not."""

import contextlib

import jax
import numpy as np

from kvlab.kernels_pallas import interpret

IMPLEMENTATIONS = ["reference", "xla", "tpu", "gpu"]


def runnable(implementation):
    if implementation in ("reference", "xla", jax.default_backend()):
        return contextlib.nullcontext()
    return interpret(implementation)


def assert_close(actual, expected, tolerance, name=""):
    """By relative RMS. A NaN fails."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
    assert error <= tolerance, f"{name}: relative RMS {error:.2e} is over {tolerance:.0e}"
