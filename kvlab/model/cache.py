"""A model's decoding state: each layer's KV cache or recurrent state, and its eviction policy's."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from kvlab.attention import SlotCache
from kvlab.attention.cache.headwise import HeadwiseCache
from kvlab.attention.cache.ring import RingCache
from kvlab.errors import KvlabError
from kvlab.model.cache_record import OTHER_MODEL, CacheRecord, Origin
from kvlab.model.memory import bytes_of
from kvlab.model.policies import softmax_layers
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import constrain, follows_mesh, per_row_axes
from kvlab.retention import Policy
from kvlab.retention.allocation import Shares, head_budgets
from kvlab.retention.layers import evicting_layers
from kvlab.retention.state import PolicyState, RatingMemory
from kvlab.retention.statistics import with_statistics

RowIndices = Sequence[int] | np.ndarray
Capacities = int | np.ndarray  # numbers of slots, which broadcast to [layer, group]
FIXED_ROWS = (
    "This cache's rows cannot be copied or reused. Each layer's state must be a SlotCache, or "
    "arrays of a fixed size whose first axis is the batch. So must all that a policy's `rate` "
    "changes."
)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["layers", "next_position", "policy_state"],
    meta_fields=["policy", "dtype", "shares"],
    drop_fields=["record"],
)
@dataclass(frozen=True)
class Cache:
    """All that a model needs to continue some sequences, one to a row. It is a pytree.

    `model.init_cache` makes an empty one, and `generate(..., return_cache=True)` a filled one.
    """

    layers: tuple[Any, ...]
    next_position: Int[Array, " batch"]
    policy: Policy | None = None
    policy_state: PolicyState | None = None
    record: CacheRecord | None = None
    dtype: str | None = None  # how the KV cache is quantised, if it is
    shares: Shares | None = None  # of the budget, unless all layers and heads have the same

    @property
    def nbytes(self) -> int:
        """The bytes of every array that it keeps alive, the policy's state included.

        That includes an earlier cache, if a chat's last turn will have to be read again.
        """
        conversations = self.record.conversations if self.record else ()
        earlier = {id(x.start): x.start for x in conversations if x and x.has_start}
        return bytes_of([self, *earlier.values()])

    @property
    def batch(self) -> int:
        return self.next_position.shape[0]

    @property
    def capacities(self) -> tuple[int, ...]:
        """The most tokens that each layer can hold, with 0 for one whose state has a fixed size."""
        return tuple(x.capacity if isinstance(x, SlotCache) else 0 for x in self.layers)

    @property
    def head_bytes(self) -> tuple[tuple[int, ...], ...]:
        """The bytes of one row's slots in each layer, for each head if they are stored apart."""
        each = zip(self.layers, _sizes(self, capacity_table(self)), strict=True)
        return tuple(tuple(size * x.slot_bytes for size in sizes) for x, sizes in each)

    def budgets(self, prompt_lengths: Any, own: Any = None) -> Any:
        """Returns the most tokens that each row may keep, as [row, layer or 1, group or 1].

        A sliding window is its layer's budget, whatever the policy.
        """
        budgets = np.full((len(prompt_lengths), 1, 1), np.iinfo(np.int32).max)
        if self.policy is not None:
            budgets = head_budgets(self.policy, self.shares, prompt_lengths, own)
        windows = np.array([[_window(x) or 0] for x in self.layers], np.int32)
        return budgets * (windows == 0) + windows if windows.any() else budgets

    def take(self, rows: RowIndices) -> "Cache":
        """Returns a copy of these rows. Repeating a row forks its sequence."""
        rows = self._checked(rows)
        record = record_of(self).take(rows)
        return recorded(take_rows(self, rows), record)

    def put(self, rows: RowIndices, other: "Cache") -> "Cache":
        """Returns a copy in which the other cache's rows replace these."""
        rows = self._checked(rows)
        if _kind(other) != _kind(self) or other.batch != len(rows):
            raise KvlabError(
                f"put needs a cache of {len(rows)} rows, with the same policy and cache dtype."
            )
        order = np.arange(self.batch)
        order[rows] = self.batch + np.arange(len(rows))
        return concatenate([self, other]).take(order)

    def constrained(self) -> "Cache":
        """Shards the cache as the kernels read it, so that no step moves it between devices."""
        return map_rows(lambda x: constrain(x, per_row_axes(x)), self)

    def _checked(self, rows: RowIndices) -> np.ndarray:
        if self.policy_state and not self.policy_state.memory.movable:
            raise KvlabError(FIXED_ROWS)
        rows = np.asarray(rows)
        if rows.ndim != 1 or rows.dtype.kind != "i" or not np.isin(rows, range(self.batch)).all():
            raise KvlabError(f"Give a list of rows from 0 to {self.batch - 1}, not {rows}.")
        return rows


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5), keep_unused=True)
@follows_mesh
def empty_cache(
    model: Any,
    batch: int,
    capacities: tuple[int, ...],
    policy: Policy | None,
    dtype: str | None,
    shares: Shares | None,
    memory: Any,
) -> Cache:
    each = zip(model.blocks, capacities, strict=True)
    layers = [block.attention.init_cache(batch, capacity) for block, capacity in each]
    zeros, state = functools.partial(jnp.zeros, batch), None
    if dtype is not None:
        for index, layer in softmax_layers(model).items():
            layers[index] = layer.quantized(layers[index], dtype, policy is not None)
    if policy is not None:
        observed = {}
        for index, layer in evicting_layers(model).items():
            layers[index], observed[index] = with_statistics(layer, layers[index], policy)
            if policy.allocation == "head" and layer.stores_heads_apart:
                layers[index] = HeadwiseCache.like(layers[index], layer.independent_groups)
        state = PolicyState(zeros(jnp.int32), zeros(bool), zeros(bool), observed, memory)
    return Cache(tuple(layers), zeros(jnp.int32), policy, state, None, dtype, shares).constrained()


def has_movable_rows(model: Any, cache: Cache) -> bool:
    """Whether rows can be moved and resized. A user's variant or policy may not allow that."""
    return _has_plain_states(model) and (
        not cache.policy_state or cache.policy_state.memory.movable
    )


def capacity_table(cache: Cache) -> np.ndarray:
    """Returns the [layer, group] capacities. A layer whose heads share their slots repeats its."""
    rows = [x.head_capacities if isinstance(x, SlotCache) else (0,) for x in cache.layers]
    return np.array([np.resize(x, max(map(len, rows))) for x in rows])


def held_slots(cache: Cache, record: CacheRecord) -> np.ndarray:
    """Returns an upper bound on any row's filled slots, as [layer or 1, group or 1]."""
    return np.minimum(record.filled[:, None, None], cache.budgets(record.prompt_lengths)).max(0)


def filled_slots(cache: Cache) -> np.ndarray:
    """Reads each row's filled slots from the device, as [row, layer, group]."""
    groups, none = capacity_table(cache).shape[1], np.zeros((cache.batch, 1), int)
    each = (fetch(x.head_lengths) if isinstance(x, SlotCache) else none for x in cache.layers)
    return np.stack([x[:, np.arange(groups) % x.shape[1]] for x in each], axis=1)


def sequence_bytes(
    model: Any, cache: Cache, tokens: Capacities, prompt_length: int | None = None
) -> int:
    """Returns the bytes that one row of such a cache needs for this many tokens, under its policy.

    By default all of them are its prompt.
    """
    budgets = cache.budgets(np.array([prompt_length or tokens]))[0]
    return row_bytes(model, cache, np.minimum(tokens, budgets))


def row_bytes(model: Any, cache: Cache, capacities: Capacities) -> int:
    """Returns the bytes of one row of such a cache with these capacities."""
    states = [x for x in cache.layers if not isinstance(x, SlotCache)]
    memory = cache.policy_state and cache.policy_state.memory
    shared = bytes_of(memory.shared) if memory and memory.movable else 0
    own = (bytes_of(cache) - shared - bytes_of(states)) // cache.batch
    one_row = _shapes(model, 1, 1 if _has_plain_states(model) else int(np.max(capacities)))
    own += bytes_of([x for x in one_row if not isinstance(x, SlotCache)])
    each = zip(cache.layers, _sizes(cache, capacities), strict=True)
    return own + sum(x.slot_bytes * (sum(y) - sum(x.head_capacities)) for x, y in each if y)


def _sizes(cache: Cache, capacities: Capacities) -> tuple[tuple[int, ...], ...]:
    """Returns the arguments of `resized` for each layer, and none for one of a fixed size."""
    counts = [len(x.head_capacities) if isinstance(x, SlotCache) else 0 for x in cache.layers]
    table = np.broadcast_to(capacities, (len(counts), max(1, *counts))).tolist()
    each = zip(cache.layers, table, counts, strict=True)
    return tuple(layer.fitted(*row[:count]) if count else () for layer, row, count in each)


def _window(layer: Any) -> int | None:
    return layer.window if isinstance(layer, RingCache) else None


def _kind(cache: Cache) -> tuple[Any, ...]:
    return cache.policy, cache.dtype, cache.shares


def _has_plain_states(model: Any) -> bool:
    """Whether each state but a `SlotCache` has a fixed size and leads with the batch."""
    both = zip(_shapes(model, 1, 1), _shapes(model, 2, 2), strict=True)
    states = [pair for pair in both if type(pair[0]) not in (SlotCache, RingCache)]
    pairs = (zip(*map(jax.tree.leaves, pair), strict=True) for pair in states)
    return all(x.shape[:1] == (1,) and y.shape == (2, *x.shape[1:]) for z in pairs for x, y in z)


def _shapes(model: Any, batch: int, capacity: int, dtype: str | None = None) -> tuple[Any, ...]:
    capacities = (capacity,) * len(model.blocks)
    return empty_cache.eval_shape(model, batch, capacities, None, dtype, None, None).layers


def recorded(cache: Cache, record: CacheRecord) -> Cache:
    """Attaches a record that is true of the cache as it now is."""
    return replace(cache, record=replace(record, counters=_counters(cache)))


def record_of(cache: Cache) -> CacheRecord:
    """Returns its record, or reads one from the device if the cache has lost or outdated it."""
    if cache.next_position.is_deleted():
        raise KvlabError("This cache was donated to an earlier step. Use the one it returned.")
    record, counters = cache.record, _counters(cache)
    if record and [*map(id, record.counters)] == [*map(id, counters)]:
        return record
    fed, *lengths = map(fetch, counters)
    prompts = fetch(cache.policy_state.prompt_length) if cache.policy_state else fed
    longest = [x.reshape(len(fed), -1).max(axis=1) for x in lengths]
    return CacheRecord(fed, np.max(longest or [fed], axis=0), prompts, cache.capacities)


def record_for(model: Any, cache: Cache) -> CacheRecord:
    """Returns its record, and refuses a cache that another model has filled."""
    record = record_of(cache)
    if record.origin and (record.fed.any() or record.origin.is_of(model)):
        return replace(record, origin=record.origin.confirmed(model))

    def widths(layers: Any) -> list[Any]:
        parts = [(x.parts, x.formats) if isinstance(x, SlotCache) else (None, ()) for x in layers]
        return [(jax.tree.map(lambda y: (y.shape[2], y.dtype), x), form) for x, form in parts]

    if widths(_shapes(model, 1, 1, cache.dtype)) != widths(cache.layers):
        raise KvlabError(OTHER_MODEL)
    return replace(record, origin=Origin.of(model))


def _counters(cache: Cache) -> tuple[Array, ...]:
    return cache.next_position, *(x.lengths for x in cache.layers if isinstance(x, SlotCache))


def map_rows(function: Callable[..., Array], cache: Cache, *others: Cache) -> Cache:
    """Applies it to every array that leads with the batch. The policy's shared arrays stay."""

    def apply(x: Any, *rest: Any) -> Any:
        if isinstance(x, RatingMemory):
            per_row = jax.tree.map(function, x.per_row, *(y.per_row for y in rest))
            return replace(x, per_row=per_row)
        return function(x, *rest)

    return jax.tree.map(apply, cache, *others, is_leaf=lambda x: isinstance(x, RatingMemory))


def take_rows(cache: Cache, rows: Any, capacities: Capacities | None = None) -> Cache:
    """Copies these rows, with other capacities if they are given."""
    table = capacity_table(cache) if capacities is None else capacities
    return _taken(cache, rows, _sizes(cache, table))


@functools.partial(jax.jit, static_argnums=2)
@follows_mesh
def _taken(cache: Cache, rows: Array, sizes: tuple[tuple[int, ...], ...]) -> Cache:
    cache = _with_sizes(cache, sizes)
    # The copy is of the shared arrays, which a step would otherwise donate for both caches.
    return jax.tree.map(jnp.copy, map_rows(lambda x: x[rows], cache)).constrained()


@functools.partial(jax.jit, donate_argnums=0)
@follows_mesh
def put_row(cache: Cache, row: Array, other: Cache) -> Cache:
    """Overwrites a row in place with the only row of another cache of the same capacities."""
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
    return map_rows(write, cache, other).constrained()


def resize(cache: Cache, capacities: Capacities) -> Cache:
    """Changes the number of slots, and consumes the cache, so that two are never held at once."""
    layers = list(cache.layers)
    for index, (old, sizes) in enumerate(zip(cache.layers, _sizes(cache, capacities), strict=True)):
        if sizes and sizes != old.head_capacities:
            layers[index] = _resized_layer(old, sizes)
            jax.tree.map(lambda x: x.delete(), (old.parts, old.positions, old.stats))
    return replace(cache, layers=tuple(layers))


def concatenate(caches: Sequence[Cache]) -> Cache:
    """Joins their rows, with the largest of their capacities in each layer."""
    records = [*map(record_of, caches)]
    origins = [x.origin for x in records if x.origin]
    for origin in origins[1:]:
        origins[0].check_same(origin)
    return recorded(_concatenated(caches), functools.reduce(CacheRecord.joined, records))


@jax.jit
@follows_mesh
def _concatenated(caches: Sequence[Cache]) -> Cache:
    sizes = _sizes(caches[0], np.max([*map(capacity_table, caches)], axis=0))
    grown = (_with_sizes(x, sizes) for x in caches)
    return map_rows(lambda *rows: jnp.concatenate(rows), *grown).constrained()


def _with_sizes(cache: Cache, sizes: tuple[tuple[int, ...], ...]) -> Cache:
    layers = (x.resized(*y) if y else x for x, y in zip(cache.layers, sizes, strict=True))
    return replace(cache, layers=tuple(layers))


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _resized_layer(layer: SlotCache, sizes: tuple[int, ...]) -> SlotCache:
    return jax.tree.map(lambda x: constrain(x, per_row_axes(x)), layer.resized(*sizes))
