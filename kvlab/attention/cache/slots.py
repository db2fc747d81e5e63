"""`SlotCache`: one softmax layer's KV cache, with a slot for each token."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention.base import Context
from kvlab.attention.cache import moves
from kvlab.attention.cache.exact import NOWHERE, ExactTokens, Parts
from kvlab.attention.cache.formats import Format, KernelFormat, Unquantised
from kvlab.kernels_pallas.decode.quantized import dequantized
from kvlab.kernels_pallas.padding import pad_to

Entries = dict[str, Float[Array, "batch time group width"]]
Tokens = tuple[Entries, Int[Array, "batch slot"]]  # with their positions
PerHead = Int[Array, "batch group"]  # with one group if all heads agree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SlotCache:
    """One layer's KV cache: a slot per token, filled from the front, with the slot axis last."""

    parts: dict[str, Any]  # each a [batch, group, width, slot] array, or what a format stores
    positions: Int[Array, "batch 1 1 slot"]
    lengths: Int[Array, " batch"]  # counts on past the capacity, so that an overflow shows
    # What an eviction policy knows about each slot. It moves with the slot.
    stats: dict[str, Float[Array, "batch group 1 slot"]] = field(default_factory=dict)
    exact: ExactTokens | None = None  # if the format keeps some tokens unquantised
    # How each part is stored, if the cache is quantised.
    formats: tuple[tuple[str, Format], ...] = field(default=(), metadata={"static": True})
    # Within a decode step that may evict: the slot of each head that the step's token takes.
    vacancy: PerHead | None = None

    @classmethod
    def empty(cls, entries: Mapping[str, Any], batch: int, capacity: int) -> "SlotCache":
        """Returns an empty cache for tokens with the shapes and dtypes of `entries`."""
        return cls(
            {n: jnp.zeros((batch, *x.shape[2:], capacity), x.dtype) for n, x in entries.items()},
            jnp.zeros((batch, 1, 1, capacity), jnp.int32),
            jnp.zeros(batch, jnp.int32),
        )

    def quantized(self, formats: Mapping[str, Format], exact: ExactTokens | None) -> Self:
        """Returns this empty cache, with its parts stored in these formats."""
        cache = replace(self, exact=exact, formats=tuple(sorted(formats.items())))
        entries = {name: jnp.moveaxis(x, -1, 1) for name, x in self.parts.items()}
        shapes = jax.eval_shape(lambda x: cache._encoded(cache._rotated(x)), entries)
        return replace(cache, parts=jax.tree.map(jnp.zeros_like, shapes))

    @property
    def capacity(self) -> int:
        """The most tokens that a KV head can hold."""
        return max(self.head_capacities)

    @property
    def head_capacities(self) -> tuple[int, ...]:
        """Each KV head's number of slots, or one number if all heads share their slots."""
        return (self.positions.shape[-1],)

    @property
    def head_lengths(self) -> PerHead:
        return self.lengths.reshape(len(self.lengths), -1)

    @property
    def filled(self) -> Bool[Array, "batch slot"]:
        return self.filled_by_head.any(axis=1)

    @property
    def filled_by_head(self) -> Bool[Array, "batch group slot"]:
        return jnp.arange(self.capacity) < self.head_lengths[..., None]

    @property
    def has_overflowed(self) -> Bool[Array, " batch"]:
        return jnp.any(self.head_lengths > jnp.array(self.head_capacities), axis=1)

    @property
    def slot_bytes(self) -> int:
        """The bytes of one slot with its position and statistics, in one head if heads differ."""
        return _bytes_per_slot((self.parts, self.positions, self.stats)) // len(
            self.head_capacities
        )

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's entries and their scales."""
        return _bytes_per_slot(self.parts)

    @property
    def fixed_bytes(self) -> int:
        """The bytes of one row that do not grow with its capacity: int4's exact tokens."""
        arrays = jax.tree.leaves(self.exact)
        return sum(x.size * x.dtype.itemsize for x in arrays) // len(self.lengths)

    @property
    def token_positions(self) -> Int[Array, "batch group slot"]:
        """The position at which each slot's token was read."""
        return self.by_head(self.stats.get("position", self.positions))[:, :, 0]

    @property
    def bias(self) -> Float[Array, "batch group slot"] | None:
        """What is added to each slot's attention logits, under a policy that rewrites slots."""
        return self.by_head(self.stats["bias"])[:, :, 0] if "bias" in self.stats else None

    @property
    def is_lean(self) -> bool:
        return any(form.is_lean for _, form in self.formats)

    @property
    def kernels_read_parts(self) -> bool:
        """Whether the decode kernels can read the parts as they are stored."""
        return all(isinstance(form, KernelFormat) for _, form in self.formats)

    def read(self) -> Tokens:
        """Returns every slot's entries, in the layout that `append` takes, and their positions."""
        entries = {name: self._decoded(name) for name in self.parts}
        return entries, self.by_head(self.positions)[:, 0, 0]

    def taken(self, at: moves.Places) -> "SlotCache":
        """Returns some of each head's slots as a full cache of their own, without statistics."""
        parts, positions = jax.tree.map(lambda x: self.take(x, at), (self.parts, self.positions))
        lengths = jnp.full(len(at), at.shape[2])
        exact = self.exact and self.exact.reordered(at, lengths[:, None])
        return SlotCache(parts, positions, lengths, {}, exact, self.formats)

    def history(self) -> tuple[Tokens, Bool[Array, "batch group slot"]]:
        """Returns the cached tokens that a further prompt attends to, and which are filled."""
        return self.read(), self.filled_by_head

    def dequantized(self) -> "SlotCache":
        """Returns the cache with plain arrays as its parts, which copies any that is quantised."""
        if not self.formats:
            return self
        parts = {name: jnp.moveaxis(x, 1, -1) for name, x in self.read()[0].items()}
        return replace(self, parts=parts, exact=None, formats=())

    def matching(self, entries: Entries) -> Entries:
        """Repeats the entries' KV heads to match a cache that replicates them across devices."""
        groups = {name: jax.tree.leaves(x)[0].shape[1] for name, x in self.parts.items()}
        return {n: moves.repeated(x, max(groups[n], x.shape[2]), 2) for n, x in entries.items()}

    @jax.named_scope("cache_append")
    def append(self, entries: Entries, context: Context) -> Self:
        """Adds the tokens of each row's last segment. A new segment first empties the row."""
        is_new = context.last_segment != 1
        before = jnp.where(is_new[:, None], 0, self.head_lengths)
        start = before if self.vacancy is None else self.vacancy
        count = jnp.sum(context.segment_ids == context.last_segment[:, None], axis=1)
        first_token, tokens = context.lengths - count, self._rotated(self.matching(entries))
        cache, parts = self, dict(self.parts)
        if self.exact is not None:
            exact, leaving, freed = self._append_exact(
                self.exact.emptied(is_new), tokens, first_token, count, start
            )
            cache = replace(self, exact=exact)
            for name, x in cache._encoded(leaving).items():
                parts[name] = jax.tree.map(functools.partial(self.put, at=freed), parts[name], x)
            # An exact token gets its codes only when it leaves the window. With budgets by head
            # they are written now too, since masking stale scales would touch the whole pool.
            if context.positions.shape[1] == 1 and self.lengths.ndim == 1:
                tokens = {name: x for name, x in tokens.items() if name not in leaving}
        write = functools.partial(self._append, start=start, first_token=first_token, count=count)
        for name, x in cache._encoded(tokens).items():
            parts[name] = jax.tree.map(write, parts[name], x)
        cache = replace(
            cache,
            parts=parts,
            positions=write(self.positions, context.positions[:, None, None]),
            lengths=(before + count[:, None]).reshape(self.lengths.shape),
        )
        if "bias" in self.stats:  # a freed slot still has its last token's
            return cache.with_latest_stats({"bias": 0 * context.positions}, count)
        return cache

    def with_latest_stats(self, values: Mapping[str, Array], count: Int[Array, " batch"]) -> Self:
        """Sets the statistics of the `count` slots that each row has just appended.

        Each value is [batch, time], or [batch, time, group]. Other statistics stay as they are.
        """

        def write(name: str, slots: Array) -> Array:
            if name not in values:
                return slots
            tokens = jnp.atleast_3d(values[name]).mT[:, :, None].astype(self._as_read(slots).dtype)
            tokens = moves.repeated(tokens, max(slots.shape[1], tokens.shape[1]), 1)
            return self._write(slots, tokens, start, 0 * count)

        start = self.head_lengths - count[:, None] if self.vacancy is None else self.vacancy
        return replace(self, stats={name: write(name, x) for name, x in self.stats.items()})

    def reordered(self, order: Int[Array, "batch group slot"], lengths: Array) -> Self:
        """Evicts tokens by moving the slots to keep to the front, and shortening each row.

        `order` lists the kept slots first, and `lengths` counts them. A row whose length stays the
        same is not permuted.
        """
        lengths = lengths.reshape(self.head_lengths.shape)
        rows = jnp.any(lengths != self.head_lengths, axis=1)
        order = jnp.where(rows[:, None, None], order, jnp.arange(order.shape[2]))
        cache = self.map_slots(lambda x: moves.reorder(x, order, rows), lengths)
        return replace(cache, exact=self.exact and self.exact.reordered(order, lengths))

    def awaiting_token(self, groups: int) -> Self:
        """Makes each group's next free slot its `vacancy`, unless `without` then frees one."""
        return replace(
            self, vacancy=jnp.broadcast_to(self.head_lengths, (len(self.lengths), groups))
        )

    def without(self, slot: Int[Array, "batch group"], heads: Bool[Array, "batch #group"]) -> Self:
        """Evicts `slot` from the given heads. Nothing moves: the next token is written into it."""
        return replace(
            self,
            lengths=(self.head_lengths - heads).reshape(self.lengths.shape),
            vacancy=jnp.where(heads, slot, self.head_lengths),
            exact=self.exact and self.exact.without(jnp.where(heads, slot, NOWHERE)),
        )

    def with_first(self, entries: Entries, positions: Int[Array, "batch time"]) -> Self:
        """Overwrites the first slots of each row with these entries and positions."""
        tokens, zeros = self._rotated(self.matching(entries)), 0 * self.head_lengths
        write = functools.partial(self._write, start=zeros, first_token=zeros[:, 0])
        return replace(
            self,
            parts=jax.tree.map(write, self.parts, self._encoded(tokens)),
            positions=write(self.positions, positions[:, None, None]),
            exact=self.exact and self.exact.overwritten(tokens, {}),
        )

    def rewritten(self, entries: Entries, changed: Entries) -> Self:
        """Stores new entries, laid out as `read` gives them, where `changed` is true.

        Every other slot keeps its bytes, so that it is not quantised a second time.
        """
        tokens, parts = self._rotated(self.matching(entries)), dict(self.parts)
        masks = {name: jnp.moveaxis(x, 1, -1) for name, x in self.matching(changed).items()}
        for name, x in self._encoded(tokens).items():
            choose = functools.partial(jnp.where, masks[name])
            parts[name] = jax.tree.map(choose, x, parts[name])
        return replace(
            self, parts=parts, exact=self.exact and self.exact.overwritten(tokens, masks)
        )

    def first(self, capacity: int) -> Self:
        """Returns the cache cut to its first `capacity` slots."""
        return self.resized(min(capacity, self.capacity))

    def resized(self, capacity: int) -> Self:
        """Returns the cache cut or padded to this many slots."""
        return self.map_slots(lambda x: pad_to(x[..., :capacity], 3, capacity), self.lengths)

    # The layout of the slots. `HeadwiseCache`, `PooledCache` and `RingCache` override these.

    def opened(self, capacity: int) -> "SlotCache":
        """Returns a copy with this many slots in every head, to read a prompt or to reorder."""
        return self.resized(capacity)

    def holding(self, opened: Any) -> Self:
        """Returns the cache with the contents of an `opened` one, which must fit."""
        return opened.resized(self.capacity)

    def by_head(self, x: Array) -> Array:
        """Returns a stored array with each head's own slots on the last axis."""
        return x

    def overwritten(self, x: Array, by_head: Array) -> Array:
        """Returns a stored array with new contents, which are laid out as `by_head` gives them."""
        return by_head

    def take(self, x: Array, at: moves.Places) -> Array:
        """Returns some of each head's slots of a stored array."""
        return moves.take(x, moves.match_groups(x, at))

    def put(self, x: Array, values: Array, at: moves.Places) -> Array:
        """Overwrites some of each head's slots of a stored array. It skips those past the end."""
        return moves.put(x, moves.match_groups(x, at), values)

    def _as_read(self, x: Array) -> Array:
        return x

    def _write(self, x: Array, tokens: Array, start: PerHead, first_token: Array) -> Array:
        if start.shape[1] > 1:  # each group of heads has a vacancy of its own
            return self.put(x, tokens, start[..., None])
        return moves.write(x, jnp.moveaxis(tokens, -1, 1), start[:, 0], first_token)

    def _append(
        self, x: Array, tokens: Array, start: PerHead, first_token: Array, count: Array
    ) -> Array:
        return self._write(x, tokens, start, first_token)

    def _append_exact(
        self, exact: ExactTokens, tokens: Parts, first_token: Array, count: Array, start: PerHead
    ) -> tuple[ExactTokens, Parts, moves.Places]:
        return exact.append(tokens, first_token, count, start)

    def map_slots(self, function: Callable[[Array], Array], lengths: Array) -> Self:
        parts, positions, stats = jax.tree.map(function, (self.parts, self.positions, self.stats))
        lengths = lengths.reshape(self.lengths.shape)
        return replace(self, parts=parts, positions=positions, lengths=lengths, stats=stats)

    def _rotated(self, entries: Entries) -> Parts:
        """Rotates entries and puts the token axis last. Any that may stay exact get 16 bits."""
        parts = dict(entries)
        for name, form in self.formats:
            if name not in parts:
                continue
            parts[name] = form.rotate(parts[name])
            if self.exact is not None or isinstance(form, Unquantised):
                parts[name] = parts[name].astype(form.exact_dtype)
        return {name: jnp.moveaxis(x, 1, -1) for name, x in parts.items()}

    def _encoded(self, rotated: Parts) -> dict[str, Any]:
        formats = {name: x for name, x in self.formats if not isinstance(x, Unquantised)}
        means = self.exact.means if self.exact else {}

        def centred(name: str, x: Array) -> Array:
            return x - means[name].astype(jnp.float32) if name in means else x

        return {
            name: formats[name].encode_slots(centred(name, x)) if name in formats else x
            for name, x in rotated.items()
        }

    def _decoded(self, name: str) -> Float[Array, "batch slot group width"]:
        x, form = jax.tree.map(self.by_head, self.parts[name]), dict(self.formats).get(name)
        if form is None:
            return jnp.moveaxis(x, -1, 1)
        x = form.decode_slots(x)
        if not isinstance(form, KernelFormat):  # it may decode an empty slot's zeros as NaN
            x = jnp.where(moves.match_groups(x, self.filled_by_head)[:, :, None], x, 0)
        if self.exact is not None and name in self.exact.parts:
            slots = moves.match_groups(x, self.exact.slots[:, :, 0])
            x += self.exact.means.get(name, 0)
            x = moves.put(x, slots, dequantized(self.exact.parts[name]).astype(x.dtype))
        return form.unrotate(jnp.moveaxis(x, -1, 1)).astype(form.dtype)


def _bytes_per_slot(arrays: Any) -> int:
    return sum(x.shape[1] * x.shape[2] * x.dtype.itemsize for x in jax.tree.leaves(arrays))
