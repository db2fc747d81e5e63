"""Matrix products and gathers, rearranged to avoid XLA's slow layouts on a CPU.

Each function is mathematically equal to the plain form that it replaces.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.products import einsum
from kvlab.kernels_pallas.target import target_platform
from kvlab.parallel.mesh import current_mesh

_SPLIT_K = 16


def on_one_cpu() -> bool:
    """Returns whether the current trace is for a CPU with no mesh."""
    return target_platform() == "cpu" and not current_mesh()


def project(x: Array, kernel: Array, *dimensions: Any, **options: Any) -> Array:
    """Computes a linear layer's `x @ kernel`, as a replacement for `lax.dot_general`."""
    if not on_one_cpu() or x.dtype != jnp.float32:
        return jax.lax.dot_general(x, kernel, *dimensions, **options)
    # With two leading axes, XLA would transpose the outputs' gradient to find the kernel's.
    rows = x.reshape(-1, x.shape[-1])
    if not 1 < len(rows) <= xla_blocks().few_rows or len(kernel) % _SPLIT_K:
        return (rows @ kernel).reshape(*x.shape[:-1], -1)
    # For a few rows, a CPU spends longer repacking a whole matrix than reading it.
    pieces = rows.reshape(len(rows), len(kernel) // _SPLIT_K, _SPLIT_K).swapaxes(0, 1)
    pieces @= kernel.reshape(-1, _SPLIT_K, kernel.shape[1])
    return pieces.sum(axis=0).reshape(*x.shape[:-1], -1)


def vocabulary_product(hidden: Array, table: Array, dtype: DTypeLike) -> Array:
    """Returns hidden @ table.T in float32."""
    if hidden.ndim == 2 and len(hidden) <= 4 * xla_blocks().few_rows:
        # A CPU repacks only the right operand. The barrier keeps XLA from swapping them back.
        return jax.lax.optimization_barrier(einsum("vw,bw->vb", table, hidden, dtype)).T
    if on_one_cpu():  # with two leading axes, the backward pass would transpose the logits
        logits = einsum("bw,vw->bv", hidden.reshape(-1, hidden.shape[-1]), table, dtype)
        return logits.reshape(*hidden.shape[:-1], -1)
    return einsum("...w,vw->...v", hidden, table, dtype)


def target_logits(logits: Array, targets: Array) -> Array:
    """Picks each target's logit. A masked sum shards over the vocabulary, where a gather cannot."""
    if on_one_cpu():  # a CPU would materialise the masked logits before summing them
        return jnp.take_along_axis(logits, targets[..., None], -1, wrap_negative_indices=False)[
            ..., 0
        ]
    return jnp.sum(logits, axis=-1, where=jnp.arange(logits.shape[-1]) == targets[..., None])
