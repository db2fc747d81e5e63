"""The KV cache that every softmax attention variant uses."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention.base import Context
from kvlab.kernels_pallas.padding import pad_to
from kvlab.parallel.sharding import on_shards

Entries = dict[str, Float[Array, "batch time group width"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SlotCache:
    """One layer's KV cache: a slot per token, filled from the front, with the slot axis last."""

    parts: dict[str, Float[Array, "batch group width slot"]]
    positions: Int[Array, "batch 1 1 slot"]
    lengths: Int[Array, " batch"]  # counts on past the capacity, so that an overflow shows
    # What an eviction policy knows about each slot. It moves with the slot.
    stats: dict[str, Float[Array, "batch group 1 slot"]] = field(default_factory=dict)

    @classmethod
    def empty(cls, entries: Mapping[str, Any], batch: int, capacity: int) -> "SlotCache":
        """Returns an empty cache for tokens with the shapes and dtypes of `entries`."""
        return cls(
            {n: jnp.zeros((batch, *x.shape[2:], capacity), x.dtype) for n, x in entries.items()},
            jnp.zeros((batch, 1, 1, capacity), jnp.int32),
            jnp.zeros(batch, jnp.int32),
        )

    @property
    def capacity(self) -> int:
        return self.positions.shape[-1]

    @property
    def filled(self) -> Bool[Array, "batch slot"]:
        return jnp.arange(self.capacity) < self.lengths[:, None]

    @property
    def slot_bytes(self) -> int:
        """The bytes of one slot in one row, with its position and statistics."""
        arrays = jax.tree.leaves((self.parts, self.positions, self.stats))
        return sum(x.shape[1] * x.shape[2] * x.dtype.itemsize for x in arrays)

    @property
    def token_positions(self) -> Int[Array, "batch group slot"]:
        """The position at which each slot's token was read."""
        return self.stats.get("position", self.positions)[:, :, 0]

    def read(self) -> tuple[Entries, Int[Array, "batch slot"]]:
        """Returns every slot's entries, in the layout that `append` takes, and their positions."""
        entries = {name: jnp.moveaxis(x, -1, 1) for name, x in self.parts.items()}
        return entries, self.positions[:, 0, 0]

    def matching(self, entries: Entries) -> Entries:
        """Repeats the entries' KV heads to match a cache that replicates them across devices."""
        return {name: _repeated(x, self.parts[name].shape[1], 2) for name, x in entries.items()}

    @jax.named_scope("cache_append")
    def append(self, entries: Entries, context: Context) -> "SlotCache":
        """Adds the tokens of each row's last segment. A new segment first empties the row."""
        kept = jnp.where(context.last_segment == 1, self.lengths, 0)
        count = jnp.sum(context.segment_ids == context.last_segment[:, None], axis=1)

        write = functools.partial(_write, index=kept, first_token=context.lengths - count)
        return replace(
            self,
            parts=jax.tree.map(write, self.parts, self.matching(entries)),
            positions=write(self.positions, context.positions[..., None, None]),
            lengths=kept + count,
        )

    def with_latest_stats(
        self, values: Mapping[str, Float[Array, "batch time"]], count: Int[Array, " batch"]
    ) -> "SlotCache":
        """Sets the statistics of the `count` slots that each row has just appended."""

        def write(name: str, slots: Array) -> Array:
            tokens = jnp.repeat(values[name][..., None, None], slots.shape[1], axis=2)
            return _write(slots, tokens.astype(slots.dtype), self.lengths - count, 0 * count)

        return replace(self, stats={name: write(name, x) for name, x in self.stats.items()})

    def reordered(self, order: Int[Array, "batch group slot"], lengths: Array) -> "SlotCache":
        """Evicts tokens by moving the slots to keep to the front, and shortening each row.

        `order` lists the kept slots first, and `lengths` counts them. A row whose length stays the
        same is not permuted.
        """

        def reorder(x: Array) -> Array:
            inputs = (x, _match_groups(x, order), lengths != self.lengths)
            return on_shards(
                _reorder, inputs, ("batch heads", "batch heads", "batch"), "batch heads"
            )

        return self._map(reorder, lengths)

    def without(self, slot: Int[Array, "batch group"], rows: Bool[Array, " batch"]) -> "SlotCache":
        """Evicts `slot` from the given rows, by moving the last filled slot into its place."""
        last = jnp.maximum(self.lengths - 1, 0)
        slot = jnp.where(rows[:, None], slot, last[:, None])

        def move(x: Array) -> Array:
            axes = ("batch heads", "batch", "batch heads")
            return on_shards(_move_slot, (x, last, _match_groups(x, slot)), axes, "batch heads")

        return self._map(move, self.lengths - rows)

    def with_first(self, entries: Entries, positions: Int[Array, "batch time"]) -> "SlotCache":
        """Overwrites the first slots of each row with these entries and positions."""

        def write(slots: Array, tokens: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(slots, jnp.moveaxis(tokens, 1, -1), 0, 3)

        parts = jax.tree.map(write, self.parts, self.matching(entries))
        return replace(
            self, parts=parts, positions=write(self.positions, positions[..., None, None])
        )

    def first(self, capacity: int) -> "SlotCache":
        """Returns the cache cut to its first `capacity` slots."""
        return self._map(lambda x: x[..., :capacity], self.lengths)

    def resized(self, capacity: int) -> "SlotCache":
        """Returns the cache cut or padded to `capacity` slots."""
        return self._map(lambda x: pad_to(x[..., :capacity], 3, capacity), self.lengths)

    def _map(self, function: Callable[[Array], Array], lengths: Array) -> "SlotCache":
        parts, positions, stats = jax.tree.map(function, (self.parts, self.positions, self.stats))
        return SlotCache(parts, positions, lengths, stats)


def _match_groups(slots: Array, per_group: Array) -> Array:
    """Adapts per-group indices to the number of groups in `slots`.

    Positions are stored once and follow the first group. They matter only when all groups agree.
    """
    if per_group.shape[1] == 1 or slots.shape[1] == 1:
        return per_group[:, :1]
    return _repeated(per_group, slots.shape[1], 1)


def _repeated(x: Array, groups: int, axis: int) -> Array:
    return x if x.shape[axis] == groups else jnp.repeat(x, groups // x.shape[axis], axis)


def _reorder(slots: Array, order: Array, rows: Bool[Array, " batch"]) -> Array:
    """Permutes the slots one row at a time, since a single gather would copy the whole cache."""
    chosen = jnp.argsort(~rows)

    def one_row(index: Array, slots: Array) -> Array:
        row = chosen[index]
        moved = jnp.take_along_axis(slots[row], order[row][:, None], axis=2, mode="clip")
        return lax.dynamic_update_index_in_dim(slots, moved, row, 0)

    return lax.fori_loop(0, rows.sum(), one_row, slots)


def _move_slot(slots: Array, source: Array, target: Int[Array, "batch group"]) -> Array:
    batch, groups = target.shape
    moved = jax.vmap(lambda row, index: lax.dynamic_slice_in_dim(row, index, 1, 2))(slots, source)
    row, group = jnp.indices(target.shape)
    return lax.scatter(
        slots,
        jnp.stack([row, group, 0 * row, target], axis=2).reshape(-1, 4),
        moved.reshape(batch * groups, 1, -1, *moved.shape[2:]),
        lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3)),
        unique_indices=True,
    )


def _write(slots: Array, tokens: Array, index: Array, first_token: Array) -> Array:
    axes = ("batch heads", "batch . heads", "batch", "batch")
    return on_shards(_write_tokens, (slots, tokens, index, first_token), axes, "batch heads")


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
