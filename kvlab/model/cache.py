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
from kvlab.attention.cache import host
from kvlab.attention.cache.headwise import PooledCache
from kvlab.attention.cache.pool import resize_pool
from kvlab.errors import KvlabError
from kvlab.model.bare_arrays import with_classes_of
from kvlab.model.cache_record import OTHER_MODEL, CacheRecord, ModelIdentity
from kvlab.model.cache_spec import CacheSpec, Capacities
from kvlab.model.memory import bytes_of
from kvlab.model.split import FlatModule, split
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import constrain, follows_mesh, paced, per_row_axes
from kvlab.retention import Policy
from kvlab.retention.state import PolicyState, RatingMemory

RowIndices = Sequence[int] | np.ndarray


@jax.tree_util.register_pytree_node_class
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

    def tree_flatten(self) -> tuple[tuple[Any, ...], CacheSpec]:
        """Lists each pool's arrays once, with the last of its layers."""
        layers = tuple(
            x if spec.pool in (None, index) else replace(x, parts={}, positions=None, stats={})
            for index, (spec, x) in enumerate(zip(self.spec.layers, self.layers, strict=True))
        )
        return (layers, self.next_position, self.policy_state), self.spec

    @classmethod
    def tree_unflatten(cls, spec: CacheSpec, children: tuple[Any, ...]) -> "Cache":
        layers, position, state = children
        cache = cls(layers, position, spec, state)
        return cache.with_layers(layers) if isinstance(layers, tuple) else cache

    def with_layers(self, layers: Sequence[Any]) -> "Cache":
        """Replaces the layers' states. Each pool is taken from the last of its layers."""
        pools: Any = [x.pool for x in self.spec.layers]
        each = zip(layers, pools, strict=True)
        shared = (x.sharing(layers[last]) if isinstance(x, PooledCache) else x for x, last in each)
        return replace(self, layers=tuple(shared), record=None)

    def layer_after(self, earlier: Sequence[Any]) -> Any:
        """Returns the state of the layer that follows these, with its pool as they have left it."""
        pool, layer = self.spec.layers[len(earlier)].pool, self.layers[len(earlier)]
        peers = [y for x, y in zip(self.spec.layers, earlier, strict=False) if x.pool == pool]
        return layer.sharing(peers[-1]) if pool is not None and peers else layer

    @property
    def policy(self) -> Policy | None:
        """The policy that holds it to a budget, or None."""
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
    def host_bytes(self) -> int:
        """The bytes of the full cache that a policy keeps on the host."""
        return bytes_of([host.slot_arrays(x) for x in self.layers if host.is_on_host(x)])

    @property
    def device_bytes(self) -> int:
        return bytes_of(self) - self.host_bytes

    @property
    def batch(self) -> int:
        """The number of rows."""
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

    def _checked(self, rows: RowIndices) -> np.ndarray:
        rows = np.asarray(rows)
        if rows.ndim != 1 or rows.dtype.kind != "i" or not np.isin(rows, range(self.batch)).all():
            raise KvlabError(f"Give a list of rows from 0 to {self.batch - 1}, not {rows}.")
        return rows


def empty_cache(
    model: Any,
    spec: CacheSpec,
    batch: int,
    capacities: Capacities,
    origin: ModelIdentity | None = None,
) -> Cache:
    """Allocates a cache of `batch` empty rows. Giving the model's identity saves computing it."""
    parts = split(model)
    layers, observed = zip(*spec.empty_layers(parts, batch), strict=True)
    memory = spec.initial_memory or (
        spec.eviction and RatingMemory.begin(spec.eviction, parts.model, 1)
    )
    position, state = _empty_rows(parts.ends, batch, memory)
    if state is not None:
        state = replace(state, observed={i: x for i, x in enumerate(observed) if x is not None})
    # JAX's caches keep static values alive, and must not hold the policy's arrays.
    cache = resize(Cache(layers, position, replace(spec, initial_memory=None), state), capacities)
    if isinstance(cache.next_position, jax.core.Tracer):
        return cache
    origin = origin or ModelIdentity.of(parts.model)
    return recorded(cache, CacheRecord.empty(origin, batch, cache.capacities))


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
@follows_mesh
def _empty_rows(ends: FlatModule, batch: int, memory: Any) -> tuple[Array, PolicyState | None]:
    """Returns each row's position and policy state. `ends` only says where they are placed."""
    position, flag = constrained((jnp.zeros(batch, jnp.int32), jnp.zeros(batch, bool)))
    if memory is None:
        return position, None
    per_row = {i: jnp.broadcast_to(x, (batch, *x.shape[1:])) for i, x in memory.per_row.items()}
    # A step donates the cache, so it needs its own copy of what the spec holds.
    memory = jax.tree.map(jnp.copy, replace(memory, per_row=constrained(per_row)))
    return position, PolicyState(jnp.copy(position), flag, jnp.copy(flag), {}, memory)


def constrained(tree: Any) -> Any:
    """Shards a cache's arrays as the kernels read them, so that no step moves them."""
    return _map_rows(lambda x: constrain(x, per_row_axes(x)), tree)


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


def most_filled(cache: Cache) -> Any:
    """Returns, on the device, the most slots that each row has filled in any head."""
    lengths = _counters(cache)[1:]
    return _row_maximum(lengths) if lengths else np.zeros(cache.batch, np.int32)


@jax.jit
def _row_maximum(lengths: Sequence[Array]) -> Array:
    return jnp.concatenate([x.reshape(len(x), -1) for x in lengths], axis=1).max(axis=1)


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
        return [
            (jax.tree.map(lambda y: (y.shape[2], y.dtype.itemsize), x), form) for x, form in parts
        ]

    own = jax.eval_shape(lambda x: empty_cache(x, CacheSpec.of(x, None, cache.dtype), 1, 1), model)
    if widths(own.layers) != widths(cache.layers):
        raise KvlabError(OTHER_MODEL)
    return replace(record, origin=ModelIdentity.of(model))


def _counters(cache: Cache) -> tuple[Array, ...]:
    return cache.next_position, *(x.lengths for x in cache.layers if isinstance(x, SlotCache))


def _map_rows(function: Callable[..., Array], *trees: Any, shared: Any = lambda x: x) -> Any:
    """Applies a function to each array that has a row axis, and `shared` to a policy's others."""

    def apply(x: Any, *rest: Any) -> Any:
        if isinstance(x, RatingMemory):
            per_row = jax.tree.map(function, x.per_row, *(y.per_row for y in rest))
            return replace(
                x, per_row=per_row, shared=jax.tree.map(lambda y: paced(shared(y)), x.shared)
            )
        return paced(function(x, *rest))

    return jax.tree.map(apply, *trees, is_leaf=lambda x: isinstance(x, RatingMemory))


# The operations below are compiled for one array or layer, since a model has many of each shape.


def on_host(cache: Cache) -> Cache:
    """Returns the cache with the layers that its policy keeps whole on the host."""
    each = zip(cache.spec.layers, cache.layers, strict=True)
    return replace(cache, layers=tuple(host.to_host(y) if x.stays_whole else y for x, y in each))


def take_rows(cache: Cache, rows: Any, capacities: Capacities | None = None) -> Cache:
    """Copies these rows, with other capacities if they are given."""

    def taken(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return _taken(x, rows)
        if capacities is None:
            return x[rows]
        # Resized at once, since doing so afterwards would hold two copies of the whole cache.
        layer = next(i for i, y in enumerate(cache.spec.layers) if y.stays_whole)
        return host.copy_of(x[rows], 0, *cache.spec.head_capacities(capacities)[layer])

    # A step donates the shared arrays too, so each cache needs its own.
    cache = _map_rows(taken, cache, shared=_copied)
    return cache if capacities is None else resize(cache, capacities)


def put_rows(cache: Cache, first: int, other: Cache) -> Cache:
    """Overwrites rows in place, from `first` on, with another cache of the same capacities."""

    def overwritten(x: Any, rows: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return _overwritten(x, first, rows)
        x[first : first + len(rows)] = fetch(rows)
        return x

    return _map_rows(overwritten, cache, other)


def concatenate(caches: Sequence[Cache]) -> Cache:
    """Joins the caches' rows, with the largest of their capacities in each layer."""
    records = [*map(record_of, caches)]
    origins = [x.origin for x in records if x.origin]
    for origin in origins[1:]:
        origins[0].check_same(origin)
    for end in (caches[0], caches[-1]):  # a loaded cache may lack a user's own classes
        caches = [with_classes_of(end.layers, x) for x in caches]
    capacities = np.max([*map(capacity_table, caches)], axis=0)
    caches = [*map(on_host, caches)] if any(x.host_bytes for x in caches) else caches
    grown = [resize(x, capacities, consumes=False) for x in caches]
    shapes = ([y.shape[1:] for y in jax.tree.leaves(x.layers)] for x in grown)
    if len({(jax.tree.structure(x.layers), *y) for x, y in zip(grown, shapes, strict=True)}) > 1:
        raise KvlabError("These caches' rows were filled under different meshes. Use one for all.")

    def join(*rows: Any) -> Any:
        return np.concatenate(rows) if isinstance(rows[0], np.ndarray) else _joined(*rows)

    joined = _map_rows(join, *grown, shared=_copied) if grown[1:] else grown[0]
    return recorded(joined, CacheRecord.joined(records))


def resize(cache: Cache, capacities: Capacities, consumes: bool = True) -> Cache:
    """Changes the number of slots. It frees the old ones as it goes, unless told not to."""
    layers, wanted = list(cache.layers), cache.spec.head_capacities(capacities)
    for index, (old, spec) in enumerate(zip(cache.layers, cache.spec.layers, strict=True)):
        if spec.pool == index:
            pooled = [i for i, x in enumerate(cache.spec.layers) if x.pool == index]
            shares = [cache.spec.shares[i][: spec.groups] for i in pooled]  # type: ignore[index]
            found = resize_pool([layers[i] for i in pooled], [wanted[i] for i in pooled], shares)
            for i, layer in zip(pooled, found, strict=True):
                layers[i] = layer
        elif spec.pool is None and spec.groups and wanted[index] != old.head_capacities:
            change = host.resized if host.is_on_host(old) else _resized
            layers[index] = paced(change(old, *wanted[index]))
        if consumes and spec.pool in (None, index) and layers[index] is not old:
            _free((old.parts, old.positions, old.stats))
    return replace(cache, layers=tuple(layers))


def _free(arrays: Any) -> None:
    for x in jax.tree.leaves(arrays):
        if not isinstance(x, jax.core.Tracer | np.ndarray):
            x.delete()


@jax.jit
@follows_mesh
def _taken(x: Array, rows: Array) -> Array:
    return constrained(x[rows])


@functools.partial(jax.jit, donate_argnums=0)
@follows_mesh
def _overwritten(x: Array, first: Array, rows: Array) -> Array:
    return constrained(jax.lax.dynamic_update_slice_in_dim(x, rows, first, 0))


@jax.jit
@follows_mesh
def _joined(*rows: Array) -> Array:
    return constrained(jnp.concatenate(rows))


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _resized(layer: SlotCache, capacity: int) -> SlotCache:
    return constrained(layer.resized(capacity))


_copied = jax.jit(jnp.copy)
