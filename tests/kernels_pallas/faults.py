"""Breaks the TPU's grouped product in the ways that a kernel can fail on new hardware."""

import os
import signal

import jax
import numpy as np

from kvlab.kernels_pallas import grouped_matmul
from kvlab.kernels_pallas.grouped import tpu, xla

RANDOM = np.random.default_rng(1)
X, WEIGHTS = RANDOM.normal(size=(8, 16)), RANDOM.normal(size=(2, 16, 8))
SIZES = np.array([3, 5])
PRODUCT = np.concatenate([X[:3] @ WEIGHTS[0], X[3:] @ WEIGHTS[1]])
WEIGHT_GRADIENT = np.stack([X[:3].sum(0), X[3:].sum(0)])[..., None] * np.ones(8)


def _raise(error):
    raise error


FAULTS = {
    "none": lambda x: x,
    "raises": lambda _: _raise(RuntimeError("Mosaic failed to compile")),
    "wrong": lambda x: 1.01 * x,
    "nan": lambda x: np.nan * x,
    "kills": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "interrupted": lambda _: _raise(KeyboardInterrupt()),
    "device full": lambda _: _raise(RuntimeError("RESOURCE_EXHAUSTED: Out of memory")),
}


def install(forward="none", backward="none", patch=setattr):
    """Returns a list that grows whenever the kernel is traced. XLA does its arithmetic."""
    traced = []

    def broken(name, fault):
        def kernel(x, *arguments, interpret, **options):
            traced.append((name, len(x)))
            return FAULTS.get(fault, fault)(getattr(xla, name)(x, *arguments, **options))

        patch(tpu, name, kernel)

    broken("multiply", forward)
    broken("outer_sums", backward)
    return traced


def product(weights=WEIGHTS, x=X, **options):
    return grouped_matmul(x.astype("float32"), weights.astype("float32"), SIZES, **options)


def weight_gradient():
    return jax.jit(jax.grad(lambda weights: product(weights).sum()))(WEIGHTS)
