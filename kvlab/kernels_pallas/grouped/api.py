"""`grouped_matmul`: checks its input, picks an implementation, and gives it a gradient."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.backend import Backend, Implementation, choose
from kvlab.kernels_pallas.blocks import TPU
from kvlab.kernels_pallas.grouped import reference, xla
from kvlab.kernels_pallas.tiles import pad_to, precision_for, round_up

if TYPE_CHECKING:
    from jaxtyping import Float, Int

# JAX 0.12's TPU compiler multiplies every row by every group instead. 0.11's is unchecked.
TPU_HAS_RAGGED_DOT = jax.__version_info__ < (0, 11)


def grouped_matmul(
    x: Float[Array, "row input"],
    weights: Float[Array, "group input output"],
    sizes: Int[Array, " group"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "row output"]:
    """Multiplies the first sizes[0] rows by weights[0], the next sizes[1] by weights[1], ...

    Rows past the last group give 0. The cost follows the rows, and an empty group's matrix is
    not read. The product is in the dtype of `x`.
    """
    if x.ndim != 2 or weights.ndim != 3 or weights.shape[:2] != (*sizes.shape, x.shape[1]):
        raise ValueError(
            "Expected x [rows, inputs], weights [groups, inputs, outputs] and sizes [groups]; "
            f"got {x.shape}, {weights.shape} and {sizes.shape}."
        )
    return _run(x, weights, sizes.astype(jnp.int32), choose(implementation))


@functools.partial(jax.jit, static_argnames="backend")
def _run(x: Array, weights: Array, sizes: Array, backend: Backend) -> Array:
    # A back end may leave anything in the rows that it skips, and in their gradients.
    used = jnp.arange(len(x))[:, None] < sizes.sum()
    x = jnp.where(used, x, 0)
    if backend.name == "reference":
        out = reference.multiply(x, weights, sizes)
    else:
        out = _tiled(backend, x, weights, sizes)
    return jnp.where(used, out, 0)


def _ragged(x: Array, weights: Array, sizes: Array, transposed: bool) -> Array:
    rows = pad_to(x, 0, round_up(len(x), TPU.grouped_rows))
    matrices = (weights.mT if transposed else weights).astype(x.dtype)
    return lax.ragged_dot(rows, matrices, sizes, precision_for(x.dtype))[: len(x)]


def _kernel(backend: Backend, name: str) -> Any:
    # Not for the weights' gradient, which the compiler makes dense.
    if (backend.name, name) == ("tpu", "multiply") and TPU_HAS_RAGGED_DOT:
        return _ragged
    if backend.name != "gpu":
        return getattr(xla, name)
    from kvlab.kernels_pallas.grouped import gpu

    return functools.partial(getattr(gpu, name), interpret=backend.interpret)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(backend: Backend, x: Array, weights: Array, sizes: Array) -> Array:
    return _kernel(backend, "multiply")(x, weights, sizes, transposed=False)


def _forward(backend: Backend, *inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return _tiled(backend, *inputs), inputs


def _backward(backend: Backend, inputs: tuple[Array, ...], d_out: Array) -> tuple[Any, ...]:
    x, weights, sizes = inputs
    d_x = _kernel(backend, "multiply")(d_out, weights, sizes, transposed=True)
    return d_x, _kernel(backend, "outer_sums")(x, d_out, sizes, weights.dtype), None


_tiled.defvjp(_forward, _backward)
