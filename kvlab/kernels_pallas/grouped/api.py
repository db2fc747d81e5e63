"""`grouped_matmul`: checks its input, picks an implementation, and gives it a gradient."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.backend import (
    Backend,
    Choice,
    Implementation,
    Operation,
    run_differentiable,
)
from kvlab.kernels_pallas.grouped.probe import GroupedProbe

if TYPE_CHECKING:
    from jaxtyping import Float, Int

OPERATION = Operation(
    "grouped_matmul",
    (
        Backend("megablox", "tpu", "grouped.tpu"),
        Backend("triton", "gpu", "grouped.gpu"),
        Backend("xla", "xla", "grouped.xla"),
        Backend("reference", "reference", "grouped.reference"),
    ),
)


@jax.named_scope("grouped_matmul")
def grouped_matmul(
    x: Float[Array, "row input"],
    weights: Float[Array, "group input output"],
    sizes: Int[Array, " group"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "row output"]:
    """Multiplies each consecutive group of rows by its own weight matrix.

    The first sizes[0] rows use weights[0], the next sizes[1] use weights[1], and so on. Rows past
    the last group give 0. The cost is proportional to the rows, and an empty group's matrix is not
    read. The product is in the dtype of `x`.
    """
    if x.ndim != 2 or weights.ndim != 3 or weights.shape[:2] != (*sizes.shape, x.shape[1]):
        raise ValueError(
            "Expected x [rows, inputs], weights [groups, inputs, outputs] and sizes [groups]; "
            f"got {x.shape}, {weights.shape} and {sizes.shape}."
        )

    def choose(gradient: bool, x: Array, weights: Array, _: Array) -> tuple[Choice]:
        probe = GroupedProbe.like(x, weights)
        return (OPERATION.choose(implementation, probe=probe, gradient=gradient),)

    return run_differentiable(choose, _run, x, weights, sizes.astype(jnp.int32))


@functools.partial(jax.jit, static_argnames="choice")
def _run(choice: Choice, x: Array, weights: Array, sizes: Array) -> Array:
    # A back end may leave anything in the rows that it skips, and in their gradients.
    used = jnp.arange(len(x))[:, None] < sizes.sum()
    x = jnp.where(used, x, 0)
    if choice.implementation == "reference":
        out = choice.function("multiply")(x, weights, sizes)
    else:
        out = _tiled(choice, x, weights, sizes)
    return jnp.where(used, out, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(choice: Choice, x: Array, weights: Array, sizes: Array) -> Array:
    return choice.function("multiply")(x, weights, sizes, transposed=False)


def _forward(choice: Choice, *inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return _tiled(choice, *inputs), inputs


def _backward(choice: Choice, inputs: tuple[Array, ...], d_out: Array) -> tuple[Any, ...]:
    x, weights, sizes = inputs
    d_x = choice.function("multiply")(d_out, weights, sizes, transposed=True)
    return d_x, choice.function("outer_sums")(x, d_out, sizes, weights.dtype), None


_tiled.defvjp(_forward, _backward)
