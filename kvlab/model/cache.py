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
from kvlab.errors import KvlabError
from kvlab.model.cache_record import OTHER_MODEL, CacheRecord, ModelIdentity
from kvlab.model.cache_spec import CacheSpec, Capacities, HeadCapacities
from kvlab.model.memory import bytes_of
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import constrain, follows_mesh, per_row_axes
from kvlab.retention import Policy
from kvlab.retention.state import PolicyState, RatingMemory

RowIndices = Sequence[int] | np.ndarray


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["layers", "next_position", "policy_state"],
    meta_fields=["spec"],
    drop_fields=["record"],
)
@dataclass(frozen=True)
class Cache:
    """All that a model needs to continue some sequences, one to a row. It is a pytree.

    `model.init_cache` makes an empty one, and `generate(..., return_cache=True)` a filled one.
    """

    layers: tuple[Any, ...]
    next_position: Int[Array, " batch"]
    spec: CacheSpec
    policy_state: PolicyState | None = None
    record: CacheRecord | None = None

    @property
    def policy(self) -> Policy | None:
        return self.spec.policy

    @property
    def dtype(self) -> str | None:
        """The cache dtype, or None if keys and values have the model's."""
        return self.spec.cache_dtype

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
        each = zip(self.spec.layers, self.spec.head_capacities(capacity_table(self)), strict=True)
        return tuple(tuple(size * x.slot_bytes for size in sizes) for x, sizes in each)

    def budgets(self, *arguments: Any) -> Any:  # TEMPORARY
        return self.spec.budgets(*arguments)

    def take(self, rows: RowIndices) -> "Cache":
        """Returns a copy of these rows. Repeating a row forks its sequence."""
        rows = self._checked(rows)
        record = record_of(self).take(rows)
        return recorded(take_rows(self, rows), record)

    def put(self, rows: RowIndices, other: "Cache") -> "Cache":
        """Returns a copy in which the other cache's rows replace these."""
        rows = self._checked(rows)
        if other.spec != self.spec or other.batch != len(rows):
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
        rows = np.asarray(rows)
        if rows.ndim != 1 or rows.dtype.kind != "i" or not np.isin(rows, range(self.batch)).all():
            raise KvlabError(f"Give a list of rows from 0 to {self.batch - 1}, not {rows}.")
        return rows


def empty_cache(model: Any, spec: CacheSpec, batch: int, capacities: Capacities) -> Cache:
    """Allocates a cache of `batch` empty rows."""
    memory = spec.initial_memory or (spec.policy and RatingMemory.begin(spec.policy, model, 1))
    static = replace(spec, initial_memory=None)  # or JAX's caches would keep its arrays alive
    cache = _allocate(model, static, batch, spec.head_capacities(capacities), memory)
    if isinstance(cache.next_position, jax.core.Tracer):
        return cache
    return recorded(cache, CacheRecord.empty(model, batch, cache.capacities))


@functools.partial(jax.jit, static_argnums=(1, 2, 3), keep_unused=True)
@follows_mesh
def _allocate(model: Any, spec: CacheSpec, batch: int, sizes: HeadCapacities, memory: Any) -> Cache:
    layers, state = spec.empty_states(model, batch)
    if state is not None:
        per_row = {i: jnp.broadcast_to(x, (batch, *x.shape[1:])) for i, x in memory.per_row.items()}
        # A step donates the cache, so it needs its own copy of what the spec holds.
        state = replace(state, memory=jax.tree.map(jnp.copy, replace(memory, per_row=per_row)))
    return _with_sizes(Cache(layers, jnp.zeros(batch, jnp.int32), spec, state), sizes).constrained()


def capacity_table(cache: Cache) -> np.ndarray:
    """Returns the [layer, group] capacities. A layer whose heads share their slots repeats its."""
    rows = [x.head_capacities if isinstance(x, SlotCache) else (0,) for x in cache.layers]
    return np.array([np.resize(x, max(map(len, rows))) for x in rows])


def held_slots(spec: CacheSpec, record: CacheRecord) -> np.ndarray:
    """Returns an upper bound on any row's filled slots, as [layer or 1, group or 1]."""
    return np.minimum(record.filled[:, None, None], spec.budgets(record.prompt_lengths)).max(0)


def filled_slots(cache: Cache) -> np.ndarray:
    """Reads each row's filled slots from the device, as [row, layer, group]."""
    groups, none = capacity_table(cache).shape[1], np.zeros((cache.batch, 1), int)
    each = (fetch(x.head_lengths) if isinstance(x, SlotCache) else none for x in cache.layers)
    return np.stack([x[:, np.arange(groups) % x.shape[1]] for x in each], axis=1)


def sequence_bytes(model: Any, cache: Cache, *arguments: Any) -> int:  # TEMPORARY
    return cache.spec.bytes_for(*arguments)


def recorded(cache: Cache, record: CacheRecord) -> Cache:
    """Stores the host's copy of each row's length, so that later calls need not fetch it."""
    return replace(cache, record=replace(record, counters=_counters(cache)))


def record_of(cache: Cache) -> CacheRecord:
    """Returns the cache's record, or reads one from the device if it is missing or outdated."""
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
    """Returns the cache's record, and refuses a cache that another model has filled."""
    record = record_of(cache)
    if record.origin and (record.fed.any() or record.origin.is_of(model)):
        return replace(record, origin=record.origin.confirmed(model))

    def widths(layers: Any) -> list[Any]:
        parts = [(x.parts, x.formats) if isinstance(x, SlotCache) else (None, ()) for x in layers]
        return [(jax.tree.map(lambda y: (y.shape[2], y.dtype), x), form) for x, form in parts]

    own, _ = jax.eval_shape(lambda x: replace(cache.spec, policy=None).empty_states(x, 1), model)
    if widths(own) != widths(cache.layers):
        raise KvlabError(OTHER_MODEL)
    return replace(record, origin=ModelIdentity.of(model))


def _counters(cache: Cache) -> tuple[Array, ...]:
    return cache.next_position, *(x.lengths for x in cache.layers if isinstance(x, SlotCache))


def map_rows(function: Callable[..., Array], cache: Cache, *others: Cache) -> Cache:
    """Applies a function to each array that has a row axis, and not to a policy's predictor."""

    def apply(x: Any, *rest: Any) -> Any:
        if isinstance(x, RatingMemory):
            per_row = jax.tree.map(function, x.per_row, *(y.per_row for y in rest))
            return replace(x, per_row=per_row)
        return function(x, *rest)

    return jax.tree.map(apply, cache, *others, is_leaf=lambda x: isinstance(x, RatingMemory))


def take_rows(cache: Cache, rows: Any, capacities: Capacities | None = None) -> Cache:
    """Copies these rows, with other capacities if they are given."""
    table = capacity_table(cache) if capacities is None else capacities
    return _taken(cache, rows, cache.spec.head_capacities(table))


@functools.partial(jax.jit, static_argnums=2)
@follows_mesh
def _taken(cache: Cache, rows: Array, sizes: HeadCapacities) -> Cache:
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
    layers, wanted = list(cache.layers), cache.spec.head_capacities(capacities)
    for index, (old, sizes) in enumerate(zip(cache.layers, wanted, strict=True)):
        if sizes and sizes != old.head_capacities:
            layers[index] = _resized_layer(old, sizes)
            jax.tree.map(lambda x: x.delete(), (old.parts, old.positions, old.stats))
    return replace(cache, layers=tuple(layers))


def concatenate(caches: Sequence[Cache]) -> Cache:
    """Joins the caches' rows, with the largest of their capacities in each layer."""
    records = [*map(record_of, caches)]
    origins = [x.origin for x in records if x.origin]
    for origin in origins[1:]:
        origins[0].check_same(origin)
    return recorded(_concatenated(caches), functools.reduce(CacheRecord.joined, records))


@jax.jit
@follows_mesh
def _concatenated(caches: Sequence[Cache]) -> Cache:
    sizes = caches[0].spec.head_capacities(np.max([*map(capacity_table, caches)], axis=0))
    grown = (_with_sizes(x, sizes) for x in caches)
    return map_rows(lambda *rows: jnp.concatenate(rows), *grown).constrained()


def _with_sizes(cache: Cache, sizes: HeadCapacities) -> Cache:
    layers = (x.resized(*y) if y else x for x, y in zip(cache.layers, sizes, strict=True))
    return replace(cache, layers=tuple(layers))


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _resized_layer(layer: SlotCache, sizes: tuple[int, ...]) -> SlotCache:
    return jax.tree.map(lambda x: constrain(x, per_row_axes(x)), layer.resized(*sizes))
