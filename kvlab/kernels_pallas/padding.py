"""Pads arrays to tile sizes, and numbers the documents of packed and padded rows.

Segment id 0 is padding, and may stand anywhere. A document ends where the id of the next real token
differs, so an id that comes back later starts a new document.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax

if TYPE_CHECKING:
    from jaxtyping import Int


def power_of_two(size: int, at_least: int = 16) -> int:
    """Rounds `size` up to a power of two. The default minimum is Triton's smallest matmul, 16."""
    return max(at_least, 1 << (size - 1).bit_length())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: Array, axis: int, size: int, **mode: Any) -> Array:
    """Pads the end of one axis up to `size`, with zeros unless `mode` says otherwise."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, **mode)


def document_index(segment_ids: Int[Array, "batch time"]) -> Int[Array, "batch time"]:
    """Counts each row's documents from 0. Padding joins the document before it, or the first."""
    real = segment_ids != 0
    latest_real = lax.cummax(jnp.where(real, jnp.arange(real.shape[1]), 0), axis=1)
    filled = jnp.take_along_axis(segment_ids, latest_real, axis=1)
    previous = jnp.pad(filled[:, :-1], ((0, 0), (1, 0)))
    return jnp.cumsum((previous != 0) & (filled != previous), axis=1, dtype=jnp.int32)


def renumber(segment_ids: Int[Array, "batch time"]) -> Int[Array, "batch time"]:
    """Returns equivalent segment ids that run 1, 2, 3, ... along each row, with 0 for padding."""
    return jnp.where(segment_ids != 0, document_index(segment_ids) + 1, 0)
