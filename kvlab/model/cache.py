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
from kvlab.model.cache_record import OTHER_MODEL, CacheRecord
from kvlab.model.memory import bytes_of
from kvlab.model.policies import softmax_layers
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import constrain, follows_mesh, per_row_axes
from kvlab.retention import Policy
from kvlab.retention.eviction import with_statistics
from kvlab.retention.state import PolicyState, RatingMemory

RowIndices = Sequence[int] | np.ndarray


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["layers", "next_position", "policy_state"],
    meta_fields=["policy"],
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

    @property
    def nbytes(self) -> int:
        """The bytes of every array in it, the policy's state included."""
        return bytes_of(self)

    @property
    def batch(self) -> int:
        return self.next_position.shape[0]

    @property
    def capacities(self) -> tuple[int, ...]:
        """Each layer's number of slots, with 0 for a layer whose state has a fixed size."""
        return tuple(x.capacity if isinstance(x, SlotCache) else 0 for x in self.layers)

    def sequence_bytes(self, tokens: int) -> int:
        """Returns the bytes that one row needs to hold this many tokens in each layer."""
        slots = [x for x in self.layers if isinstance(x, SlotCache)]
        resized = sum(x.slot_bytes * (tokens - x.capacity) for x in slots)
        shared = bytes_of(self.policy_state.memory.shared) if self.policy_state else 0
        return (self.nbytes - shared) // self.batch + resized

    def take(self, rows: RowIndices) -> "Cache":
        """Returns a copy of these rows. Repeating a row forks its sequence."""
        rows = self._checked(rows)
        return replace(take_rows(self, rows), record=self.record and self.record.take(rows))

    def put(self, rows: RowIndices, other: "Cache") -> "Cache":
        """Returns a copy in which the other cache's rows replace these."""
        rows = self._checked(rows)
        if other.policy != self.policy or other.batch != len(rows):
            raise KvlabError(f"put needs a cache of {len(rows)} rows, under the same policy.")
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


@functools.partial(jax.jit, static_argnums=(1, 2, 3), keep_unused=True)
@follows_mesh
def empty_cache(
    model: Any, batch: int, capacities: tuple[int, ...], policy: Policy | None, memory: Any
) -> Cache:
    each = zip(model.blocks, capacities, strict=True)
    layers = [block.attention.init_cache(batch, capacity) for block, capacity in each]
    zeros, state = functools.partial(jnp.zeros, batch), None
    if policy is not None:
        observed = {}
        for index, layer in softmax_layers(model).items():
            layers[index], observed[index] = with_statistics(layer, layers[index], policy)
        state = PolicyState(zeros(jnp.int32), zeros(bool), zeros(bool), observed, memory)
    return Cache(tuple(layers), zeros(jnp.int32), policy, state).constrained()


def has_movable_rows(model: Any) -> bool:
    """Whether rows can be moved and resized. A user's variant may have a state that cannot."""
    one, two = (
        empty_cache.eval_shape(model, n, (n,) * len(model.blocks), None, None).layers
        for n in (1, 2)
    )
    states = [(x, y) for x, y in zip(one, two, strict=True) if type(x) is not SlotCache]
    pairs = (zip(*map(jax.tree.leaves, pair), strict=True) for pair in states)
    return all(x.shape[:1] == (1,) and y.shape == (2, *x.shape[1:]) for z in pairs for x, y in z)


def check_shapes(model: Any, cache: Cache) -> None:
    """Refuses another model's cache by its arrays' widths, for one that has lost its record."""

    def widths(layers: Any) -> list[Any]:
        parts = (x.parts if isinstance(x, SlotCache) else None for x in layers)
        return [x and {name: (y.shape[2], y.dtype) for name, y in x.items()} for x in parts]

    own = empty_cache.eval_shape(model, 1, (1,) * len(model.blocks), None, None)
    if widths(own.layers) != widths(cache.layers):
        raise KvlabError(OTHER_MODEL)


def record_of(cache: Cache) -> CacheRecord:
    """Returns its record, or reads one from the device if the cache has lost it."""
    if cache.next_position.is_deleted():
        raise KvlabError("This cache was donated to an earlier step. Use the one it returned.")
    if cache.record is not None:
        return cache.record
    fed = fetch(cache.next_position)
    prompts = fetch(cache.policy_state.prompt_length) if cache.policy_state else fed
    return CacheRecord(fed, prompts, cache.capacities)


def map_rows(function: Callable[..., Array], cache: Cache, *others: Cache) -> Cache:
    """Applies it to every array that leads with the batch. The policy's shared arrays stay."""

    def apply(x: Any, *rest: Any) -> Any:
        if isinstance(x, RatingMemory):
            per_row = jax.tree.map(function, x.per_row, *(y.per_row for y in rest))
            return replace(x, per_row=per_row)
        return function(x, *rest)

    return jax.tree.map(apply, cache, *others, is_leaf=lambda x: isinstance(x, RatingMemory))


@functools.partial(jax.jit, static_argnums=2)
@follows_mesh
def take_rows(cache: Cache, rows: Array, capacity: int | None = None) -> Cache:
    """Copies these rows, with `capacity` slots in each layer if that is given."""
    if capacity is not None:
        layers = (x.resized(capacity) if isinstance(x, SlotCache) else x for x in cache.layers)
        cache = replace(cache, layers=tuple(layers))
    # The copy is of the shared arrays, which a step would otherwise donate for both caches.
    return jax.tree.map(jnp.copy, map_rows(lambda x: x[rows], cache)).constrained()


@functools.partial(jax.jit, donate_argnums=0)
@follows_mesh
def put_row(cache: Cache, row: Array, other: Cache) -> Cache:
    """Overwrites a row in place with the only row of another cache of the same capacities."""
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
    return map_rows(write, cache, other).constrained()


def resize(cache: Cache, capacities: int | Sequence[int]) -> Cache:
    """Changes the number of slots, and consumes the cache, so that two are never held at once."""
    sizes = np.broadcast_to(capacities, len(cache.layers)).tolist()
    layers = list(cache.layers)
    for index, (old, size) in enumerate(zip(cache.layers, sizes, strict=True)):
        if isinstance(old, SlotCache) and old.capacity != size:
            layers[index] = _resized_layer(old, size)
            jax.tree.map(lambda x: x.delete(), (old.parts, old.positions, old.stats))
    return replace(cache, layers=tuple(layers))


def concatenate(caches: Sequence[Cache]) -> Cache:
    """Joins their rows, with the largest of their capacities in each layer."""
    records = [*map(record_of, caches)]
    origins = [x.origin for x in records if x.origin]
    for origin in origins[1:]:
        origins[0].check_same(origin)
    return replace(_concatenated(caches), record=functools.reduce(CacheRecord.joined, records))


@jax.jit
@follows_mesh
def _concatenated(caches: Sequence[Cache]) -> Cache:
    sizes = np.max([x.capacities for x in caches], axis=0).tolist()

    def grown(cache: Cache) -> Cache:
        layers = (x.resized(n) if n else x for x, n in zip(cache.layers, sizes, strict=True))
        return replace(cache, layers=tuple(layers))

    return map_rows(lambda *rows: jnp.concatenate(rows), *map(grown, caches)).constrained()


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _resized_layer(layer: SlotCache, capacity: int) -> SlotCache:
    return jax.tree.map(lambda x: constrain(x, per_row_axes(x)), layer.resized(capacity))
