"""Runs each implementation on the real device if there is one, and in its interpreter if not."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest

from kvlab.kernels_pallas import interpret
from kvlab.kernels_pallas.backend import has_triton
from kvlab.kernels_pallas.blocks import XlaBlocks


def interpreted(accelerator):
    """Returns the mark of a test of its kernels, which does nothing on the real device."""
    is_real = accelerator == jax.default_backend()
    return pytest.mark.skipif(False, reason="") if is_real else pytest.mark.interpreted


def variants(*cases, kernels=1):
    """Pairs each implementation with each case, but the slow kernels with only the first few."""
    return [
        pytest.param(*x.values, case, marks=x.marks)
        for x in IMPLEMENTATIONS
        for case in (cases[:kernels] if x.values[0] in ("tpu", "gpu") else cases)
    ]


IMPLEMENTATIONS = [
    pytest.param("reference", marks=pytest.mark.slow),
    pytest.param("xla"),
    *(pytest.param(name, marks=interpreted(name)) for name in ("tpu", "gpu")),
]
_t4 = jax.make_user_context(False)


def need_triton():
    if not has_triton():
        pytest.skip("this JAX has no Triton back end")


def runnable(implementation):
    if implementation == "gpu":
        need_triton()
    if implementation in (None, "reference", "xla", jax.default_backend()):
        return contextlib.nullcontext()
    return interpret(implementation)


@contextlib.contextmanager
def as_on_a_t4():
    """Takes the XLA paths of an accelerator without kernels. Its own context renews jit's cache."""
    with mock.patch("kvlab.kernels_pallas.blocks.CPU", XlaBlocks(decode_slots=512)), _t4(True):
        yield


def assert_close(actual, expected, tolerance, name=""):
    """By relative RMS. A NaN fails."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
    assert error <= tolerance, f"{name}: relative RMS {error:.2e} is over {tolerance:.0e}"
