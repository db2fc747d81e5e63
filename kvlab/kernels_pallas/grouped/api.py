"""`grouped_matmul`: its input checks, its choice of back end, its gradient and its probe."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.errors import KvlabError
from kvlab.kernels_pallas.backend import Choice, Implementation, Operation, run_differentiable
from kvlab.kernels_pallas.checks import Probe, largest_blocks, normal
from kvlab.kernels_pallas.padding import power_of_two

if TYPE_CHECKING:
    from jaxtyping import Float, Int


OPERATION = Operation("grouped_matmul", __package__, ("megablox", "triton"))
_PROBE_SHARES = (0.45, 0.0, 0.02, 0.5)  # of the rows: one group is empty, and some rows are in none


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
    OPERATION.require_arrays(x, weights, sizes)
    if x.ndim != 2 or weights.ndim != 3 or weights.shape[:2] != (*sizes.shape, x.shape[1]):
        raise KvlabError(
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
    multiply: Callable[..., Array] = functools.partial(_tiled, choice)
    if choice.backend == "reference":  # which JAX differentiates by itself
        multiply = choice.function("multiply")
    return jnp.where(used, multiply(x, weights, sizes), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(choice: Choice, x: Array, weights: Array, sizes: Array) -> Array:
    return choice.function("multiply")(x, weights, sizes, transposed=False)


def _backward(choice: Choice, inputs: tuple[Array, ...], d_out: Array) -> tuple[Any, ...]:
    x, weights, sizes = inputs
    d_x = choice.function("multiply")(d_out, weights, sizes, transposed=True)
    return d_x, choice.function("outer_sums")(x, d_out, sizes, weights.dtype), None


_tiled.defvjp(lambda choice, *inputs: (_tiled(choice, *inputs), inputs), _backward)


@dataclass(frozen=True)
class GroupedProbe(Probe):
    operation = OPERATION.name

    weight_dtype: str
    rows: int
    width: int
    outputs: int

    @classmethod
    def like(cls, x: Array, weights: Array) -> "GroupedProbe":
        side = largest_blocks().grouped
        rows = len(_PROBE_SHARES) * min(power_of_two(len(x) // len(weights), 128), side) - 6
        # Two whole tiles, and as much of a third as the real matrix has of its last.
        width, outputs = (min(size, 2 * side + size % side) for size in weights.shape[1:])
        return cls(x.dtype.name, weights.dtype.name, rows, width, outputs)

    def inputs(self, random: np.random.Generator) -> tuple:
        shape = (len(_PROBE_SHARES), self.width, self.outputs)
        return (
            normal(random, (self.rows, self.width), self.dtype),
            normal(random, shape, self.weight_dtype, self.width**-0.5),
            (self.rows * np.array(_PROBE_SHARES)).astype(np.int32),
        )

    def call(self, backend: str | None, *inputs: Any) -> Any:
        return grouped_matmul(*inputs)
