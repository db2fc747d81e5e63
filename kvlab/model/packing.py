"""Normalises padded and packed rows: padding goes last, and positions restart per document."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from kvlab.attention import Context

TokenInts = Int[Array, "batch time"]


def padding_last(segment_ids: TokenInts) -> tuple[TokenInts, TokenInts]:
    """Returns the permutation that moves padding to the end of each row, and its inverse."""
    real = segment_ids != 0
    real_before, index = jnp.cumsum(real, axis=1) - real, jnp.arange(real.shape[1])
    destination = jnp.where(real, real_before, real.sum(1, keepdims=True) + index - real_before)
    return jax.vmap(lambda row: index.at[row].set(index))(destination), destination


def reorder(x: Array, order: TokenInts) -> Array:
    """Gathers each row of `x` along time by that row's indices in `order`."""
    return jax.vmap(lambda row, order: row[order])(x, order)


def default_positions(segment_ids: TokenInts, start: Int[Array, " batch"]) -> TokenInts:
    """Returns positions from `start` in the first document, from 0 in others, and 0 for padding."""
    index = jnp.arange(segment_ids.shape[1])
    opens = jnp.diff(segment_ids, axis=1, prepend=1) != 0
    within = index - jax.lax.cummax(jnp.where(opens, index, 0), axis=1)
    return jnp.where(segment_ids == 0, 0, within + jnp.where(segment_ids == 1, start[:, None], 0))


def position_after(context: Context, start: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """Returns the position that follows each row's last token, or `start` if it has none."""
    last = reorder(context.positions, context.lengths[:, None] - 1)[:, 0]
    return jnp.where(context.lengths, last + 1, start)
