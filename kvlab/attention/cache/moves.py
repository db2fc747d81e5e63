"""Reads and writes slots of [batch, group, width, slot] arrays, in place and on each shard."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kvlab.parallel.sharding import on_shards

Places = Int[Array, "batch group n"]  # slot indices; one group stands for all


def match_groups(slots: Array, per_group: Array) -> Array:
    """Adapts per-group indices to the number of groups in `slots`.

    An array with one group, such as the positions, takes the first group's indices.
    """
    if per_group.shape[1] == 1 or slots.shape[1] == 1:
        return per_group[:, :1]
    return repeated(per_group, slots.shape[1], 1)


def repeated(x: Array, groups: int, axis: int) -> Array:
    return x if x.shape[axis] == groups else jnp.repeat(x, groups // x.shape[axis], axis)


def reorder(slots: Array, order: Places, rows: Bool[Array, " batch"]) -> Array:
    """Permutes the slots of the given rows."""
    axes = ("batch heads", "batch heads", "batch")
    return on_shards(_reorder, (slots, match_groups(slots, order), rows), axes, "batch heads")


def _reorder(slots: Array, order: Array, rows: Bool[Array, " batch"]) -> Array:
    """Permutes the slots one row at a time, since a single gather would copy the whole cache."""
    chosen = jnp.argsort(~rows)

    def one_row(index: Array, slots: Array) -> Array:
        row = chosen[index]
        moved = jnp.take_along_axis(slots[row], order[row][:, None], axis=2, mode="clip")
        return lax.dynamic_update_index_in_dim(slots, moved, row, 0)

    return lax.fori_loop(0, rows.sum(), one_row, slots)


def take(slots: Array, index: Places) -> Array:
    """Returns the [batch, group, width, n] slots at these places, clipped to the array."""

    def gather(slots: Array, index: Array) -> Array:
        numbers = lax.GatherDimensionNumbers((3,), (0, 1, 3), (0, 1, 3))
        size = (1, 1, slots.shape[2], 1)
        return lax.gather(slots, _corners(slots, index), numbers, size, mode="clip").mT

    return on_shards(gather, (slots, index), ("batch heads",) * 2, "batch heads")


def put(slots: Array, index: Places, values: Array) -> Array:
    """Overwrites the slots at these places. A place past the end is skipped."""

    def scatter(slots: Array, index: Array, values: Array) -> Array:
        # With all four axes in the window, XLA does not transpose the cache.
        corners = jnp.insert(_corners(slots, index), 2, 0, axis=3).reshape(-1, 4)
        windows = values.mT.reshape(-1, 1, 1, slots.shape[2], 1)
        numbers = lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3))
        return lax.scatter(slots, corners, windows, numbers, mode="drop")

    return on_shards(scatter, (slots, index, values), ("batch heads",) * 3, "batch heads")


def _corners(slots: Array, index: Places) -> Int[Array, "batch group n 3"]:
    shape = (*slots.shape[:2], index.shape[2])
    row, group, _ = jnp.indices(shape)
    return jnp.stack([row, group, jnp.broadcast_to(index, shape)], axis=3)


def write(slots: Array, tokens: Array, index: Array, first_token: Array) -> Array:
    """Writes [batch, time, group, width] tokens, from `first_token` on, from slot `index` on."""
    axes = ("batch heads", "batch . heads", "batch", "batch")
    return on_shards(_write_tokens, (slots, tokens, index, first_token), axes, "batch heads")


def write_by_group(slots: Array, tokens: Array, index: Array, first_token: Array) -> Array:
    """Writes [batch, group, width, time] tokens, from a slot `index` of each group's own on."""

    def groups_as_rows(slots: Array, tokens: Array, index: Array, first_token: Array) -> Array:
        rows, new = (x.reshape(-1, 1, *x.shape[2:]) for x in (slots, tokens))
        first_token = jnp.repeat(first_token, slots.shape[1])
        written = _write_tokens(rows, jnp.moveaxis(new, -1, 1), index.ravel(), first_token)
        return written.reshape(slots.shape)

    axes = (*["batch heads"] * 3, "batch")
    found = on_shards(groups_as_rows, (slots, tokens, index, first_token), axes, "batch heads")
    return found[:, :: found.shape[1] // slots.shape[1]]  # a wide tensor axis repeats the groups


def _write_tokens(slots: Array, tokens: Array, index: Array, first_token: Array) -> Array:
    """Fills each row from slot `index` on. What lands past the row's length is never read."""
    if tokens.shape[1] == 1:
        return _write_window(slots, jnp.moveaxis(tokens, 1, -1), index)
    size = min(tokens.shape[1], slots.shape[-1])
    start = jnp.minimum(index, slots.shape[-1] - size)  # a window must end within the cache
    offset = (start - index)[:, None] + jnp.arange(size)
    source = jnp.clip(first_token[:, None] + offset, 0, tokens.shape[1] - 1)
    moved = jnp.moveaxis(jax.vmap(lambda row, source: row[source])(tokens, source), 1, -1)
    old = jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, size, 2))(slots, start)
    return _write_window(slots, jnp.where(offset[:, None, None] >= 0, moved, old), start)


def _write_window(
    slots: Array, window: Float[Array, "batch group width time"], start: Array
) -> Array:
    # `slots.at[rows, :, :, index]` means the same, but XLA transposes the whole cache for it.
    rows = jnp.arange(len(start))
    return lax.scatter(
        slots,
        jnp.stack([rows, 0 * rows, 0 * rows, start], axis=1),
        window[:, None],
        lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3)),
        indices_are_sorted=True,
        unique_indices=True,
        mode="drop",
    )
