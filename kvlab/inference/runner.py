"""`Runner`: a model and the kind of cache that it decodes from. It sizes and prefills caches."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.configs.attention import FIX_FACTORS
from kvlab.errors import KvlabError, advice
from kvlab.inference.layer_step import prompt_slots
from kvlab.inference.prompts import bucket, padded
from kvlab.inference.step import SharedLayers, prompt_bytes, step
from kvlab.inference.two_caches.full_pass import read_prompt
from kvlab.inference.two_caches.streaming import staging_bytes
from kvlab.kernels_pallas.blocks import slot_multiple
from kvlab.kernels_pallas.padding import power_of_two, round_up
from kvlab.model.cache import (
    Cache,
    constrained,
    empty_cache,
    held_slots,
    on_host,
    put_rows,
    record_of,
    recorded,
    resize,
    take_rows,
)
from kvlab.model.cache_record import CacheRecord, ModelIdentity
from kvlab.model.cache_spec import CacheSpec, Capacities
from kvlab.model.decoder import Decoder
from kvlab.model.longrope import crosses, crossing_error, switch_length, with_rope_factors
from kvlab.model.memory import bytes_of, device_memory, require_host_memory, require_memory
from kvlab.model.split import SplitModel, split
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards, follows_mesh
from kvlab.retention import Policy
from kvlab.retention.two_caches import TwoCachePolicy

_MIN_READ_SLOTS = 256  # a finer bound would save less than it costs to compile
_MIN_TURN_TOKENS = 64  # which one row reads almost as fast as fewer, and most turns fit
_DOUBLING_LIMIT = 512  # slots; larger capacities grow by a quarter at most
_USABLE_MEMORY = 0.8  # for the weights and a full cache, beside the activations and a small cache
_PREFILL_TOKENS = 8192  # over all the rows that are read together
_NEGLIGIBLE_BYTES = 4 << 20  # uncut layers this small are not worth another compiled shape


class Prefilled(NamedTuple):
    logits: Float[Array, "batch vocab"]
    cache: Cache
    peak_bytes: int  # of all caches while it read the prompts, the prefix included


@dataclass(eq=False)
class Runner:
    """The settings that all of an `Engine`'s requests share, and the prefill that they imply."""

    model: Decoder
    spec: CacheSpec
    experts: ExpertCache | None = None  # if they are offloaded
    prefill_chunk: int | None = None
    extrapolate: bool = False  # whether sequences may pass the context that the model states
    online: bool = field(default=False, kw_only=True)  # whether requests keep coming; see `Engine`

    @property
    def parts(self) -> SplitModel:
        """The model as it is now, since the caller may change its weights between requests."""
        return split(self.model)

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        return ModelIdentity.of(self.model)

    @functools.cached_property
    def _weight_bytes(self) -> int:
        return bytes_of(self.model)

    @functools.cached_property
    def _mesh(self) -> Any:
        return mesh_of(self.model)

    def at_length(self, length: int) -> Self:
        """Returns the runner for sequences of this length, on which only LongRoPE depends."""
        if not switch_length(self.model):
            return self
        factor_set = self.model.config.rope_scaling.for_length(length).factor_set
        fixed = replace(self, model=with_rope_factors(self.model, factor_set))
        fixed.identity = self.identity  # its caches are the caller's model's
        return fixed

    def check_rereadable(self, prefix: Cache | None, subject: str) -> None:
        """Refuses to cross LongRoPE's original context, unless the text can be read again."""
        if policy := self.spec.eviction:
            obstacle = f"That would undo what {policy.name} has evicted"
            raise crossing_error(self.model, subject, obstacle)
        if prefix and not record_of(prefix).fetched().tokens:
            obstacle = "This cache has been through jax.jit, which drops its list of tokens"
            raise crossing_error(self.model, subject, obstacle)

    def prefill(
        self,
        prompts: Sequence[np.ndarray],
        capacity: Capacities | None = None,
        *,
        prefix: Cache | None = None,
        rows: Sequence[int] | np.ndarray | None = None,
        shared: SharedLayers | None = None,
        budgets: np.ndarray | None = None,
    ) -> Prefilled:
        """Reads each prompt into a row of a new cache. Long prompts go a few rows at a time.

        Args:
            capacity: The slots of the returned cache. By default, what the prompts need.
            prefix: What comes before the prompts. It is copied, and left as it is.
            rows: Each prompt's row of `prefix`. By default the row with the prompt's index.
            shared: The layers of `prefix` that are not copied, and that it holds empty.
            budgets: Each row's budget, in place of a share of its prompt. Only for scoring.
        """
        count, lengths = len(prompts), np.array([len(prompt) for prompt in prompts], np.int32)
        chosen, held = np.arange(count) if rows is None else np.array(rows), np.zeros((1, 1), int)
        if prefix is None:
            before = CacheRecord.empty(self.identity, count, ())
        else:
            held = held_slots(self.spec, before := record_of(prefix).take(chosen))
        ends = (before.fed + lengths).astype(np.int32)
        if switch := switch_length(self.model):
            if crosses(self.model, before.fed, ends):
                self.check_rereadable(prefix, "This text")
                whole = before.after_reading(prompts).tokens
                return self.prefill(whole or (), capacity, budgets=budgets)
            if ends.min() > switch or ends.max() <= switch:
                options: Any = {"prefix": prefix, "rows": rows, "budgets": budgets}
                return self.at_length(ends[0]).prefill(prompts, capacity, **options)
            if self.prefill_chunk or self.spec.small:
                raise KvlabError(
                    f"Only some of these rows pass {switch:,} tokens, where LongRoPE changes its "
                    f"factors, so they cannot be read in pieces together. {FIX_FACTORS}"
                )
        capacity = self.decoding_capacity(ends, 0) if capacity is None else capacity
        slots = capacity if shared else np.maximum(capacity, held)
        is_turn = prefix is not None and count == 1
        longest = bucket(max(int(lengths.max()), _MIN_TURN_TOKENS * is_turn))
        if self.online and not is_turn and longest in (64, 128):
            # A server prefills so often that two more shapes repay their compiling.
            longest = round_up(int(lengths.max()), longest // 4)
        chunk = min(self.prefill_chunk or longest, longest)
        tokens, real = padded(prompts, round_up(int(lengths.max()), chunk))
        # Attention from a prompt repeats a shared prefix for each row, one layer at a time.
        repeated = max(x.capacity if x else 0 for x in shared or [None])
        filled = int(held.max()) + tokens.shape[1] - chunk  # before the last chunk, unless evicted
        uncut = uncut_bytes(self.spec, self.spec.eviction, min(filled, np.max(slots)), chunk)
        at_once = self.rows_at_once(count, chunk + repeated, slots, uncut)
        self.require_memory(count, slots, at_once * chunk, prefix.host_bytes if prefix else 0)
        is_on_host = self._keeps_on_host(count, slots)
        earlier = on_host(prefix) if prefix and is_on_host else prefix

        def start(some: slice) -> Cache:
            if earlier is not None:
                cache = take_rows(earlier, chosen[some], slots)
            elif is_on_host:
                cache = empty_cache(self.parts, self.spec, len(ends[some]), 1, self.identity)
                cache = resize(on_host(cache), slots)
            else:
                cache = empty_cache(self.parts, self.spec, len(ends[some]), slots, self.identity)
            if cache.policy_state is None:
                return cache
            # A budget may depend on the whole prompt, from its first chunk on.
            own = None if budgets is None else budgets[some]
            length, own = _placed(cache.policy_state.prompt_length, ends[some], own)
            state = replace(cache.policy_state, prompt_length=length, budget=own)
            return replace(cache, policy_state=state)

        read = functools.partial(self._read, chunk=chunk, held=int(held.max()), shared=shared)
        if at_once == count:
            logits, cache, peak_bytes = read(start(np.s_[:]), tokens, real)
        else:
            cache, peak_bytes, each = start(np.s_[:]), 0, []
            for done in range(0, count, at_once):
                first = min(done, count - at_once)  # so that the last rows have the same shape
                some = np.s_[first : first + at_once]
                part = read(start(some), tokens[some], real[some])
                cache = put_rows(cache, first, part.cache)
                peak_bytes = cache.device_bytes + part.peak_bytes
                each.append(part.logits[done - first :])
                del part  # before the next rows are allocated
            logits = jnp.concatenate(each)
        cache = resize(cache, capacity)
        record = replace(before.after_reading(prompts), capacities=cache.capacities)
        peak_bytes += bytes_of(shared) + (prefix.device_bytes if prefix else 0)
        return Prefilled(logits, recorded(cache, record), peak_bytes)

    def _read(
        self,
        cache: Cache,
        tokens: np.ndarray,
        real: np.ndarray,
        chunk: int,
        held: int,
        shared: SharedLayers | None,
    ) -> Prefilled:
        """Reads padded prompts a chunk at a time, after at most `held` filled slots."""
        parts, logits, opened_bytes = self.parts, None, 0
        for first in range(0, tokens.shape[1], chunk):
            piece = np.s_[:, first : first + chunk]
            bound = filled_bound(held + first, max(cache.capacities))
            if self.spec.small:
                opened_bytes = staging_bytes(cache, chunk, bound > 0)
                latest, cache = read_prompt(parts, cache, tokens, real, piece[1], bound)
            else:
                opened_bytes = max(opened_bytes, prompt_bytes(cache, bound, chunk))
                inputs: Any = tokens[piece], real[piece], True, bound, self.experts, shared
                latest, cache = step(parts, cache, *inputs)
            logits = latest if logits is None else jnp.where(real[:, first, None], latest, logits)
        assert logits is not None
        return Prefilled(logits, cache, cache.device_bytes + opened_bytes)

    def rows_at_once(self, rows: int, tokens: int, capacity: Capacities, uncut: int) -> int:
        """Returns how many rows to prefill together, which bounds the activations.

        `uncut` is one row's `uncut_bytes`. Over those rows, it should not exceed the batch's cache.
        """
        room = max(rows * self.spec.row_bytes(capacity), _NEGLIGIBLE_BYTES)
        fitting = min(_PREFILL_TOKENS // tokens, room // uncut if uncut else rows)
        fitting = max(fitting, batch_shards(self._mesh))
        # Offloaded experts are loaded once for all rows.
        return rows if self.experts or rows <= fitting else power_of_two(fitting // 2 + 1, 1)

    def decoding_capacity(
        self,
        lengths: Any,
        new_tokens: int,
        is_conversation: bool = False,
        evicts: bool = True,
    ) -> np.ndarray:
        """Returns the slots for sequences that have these lengths before their new tokens.

        Capacities grow by constant factors, so that few shapes compile. A conversation, which
        lengthens with every turn, gets coarser ones.
        """
        lengths = np.atleast_1d(lengths)
        total = int(lengths.max()) + round_up(int(new_tokens), 32)
        doubled = power_of_two(total, _MIN_READ_SLOTS if is_conversation else 32)
        limit = _DOUBLING_LIMIT * (8 if is_conversation else 1)
        needed = round_up(doubled if doubled <= limit else bucket(total), slot_multiple())
        if not evicts:
            return np.array([[needed]])
        # A budget may depend on the prompt's length, and a head's can even fall as that grows.
        longest = needed if is_conversation else bucket(int(lengths.max()))
        shortest = longest // 2 if is_conversation or longest <= 128 else longest * 3 // 4
        budgets = self.spec.budgets(np.r_[lengths, shortest, longest]).max(axis=0)
        policy = self.spec.policy  # one that moves its sinks overwrites their slots, filled or not
        sinks = policy.sinks if policy and policy.moves_sinks else 0
        return np.minimum(needed, np.maximum(budgets, sinks))

    def require_memory(
        self, rows: int, capacity: Capacities, tokens_at_once: int = 0, host_bytes: int = 0
    ) -> None:
        """Refuses a batch whose weights, cache and activations cannot fit on the device.

        A full cache on the host must fit there, beside `host_bytes` of other caches.
        """
        remedy = advice(
            "lower --batch-size",
            "lower --max-new-tokens",
            "use --prefill-chunk, with a --policy if the cache is too large",
            "use shorter prompts",
        )
        parts = {"weights": self._weight_bytes, "cache": rows * self.spec.row_bytes(capacity)}
        if self._keeps_on_host(rows, capacity):
            parts["cache"] -= (whole := rows * self.spec.whole_bytes(capacity))
            less = advice("lower --batch-size", "use a --cache-dtype", "use a shorter text")
            require_host_memory("The full cache needs", whole + host_bytes, self._mesh, less)
        if tokens_at_once:  # a block holds at least its input, that input's norm, and its output
            each = 3 * self.model.config.width * jnp.dtype(self.model.dtype).itemsize
            parts["activations"] = tokens_at_once * each
        require_memory("Decoding", parts, self._mesh, remedy)

    def placed(self, cache: Cache, rows: int, capacity: Capacities) -> Cache:
        """Prepares a cache to grow to this size: refuses, or moves it to the host if need be."""
        self.require_memory(rows, capacity)
        return on_host(cache) if self._keeps_on_host(rows, capacity) else cache

    def _keeps_on_host(self, rows: int, capacity: Capacities) -> bool:
        if not isinstance(policy := self.spec.policy, TwoCachePolicy):
            return False
        if policy.full_cache is not None:
            return policy.full_cache == "host"
        needed, mesh = self._weight_bytes + rows * self.spec.row_bytes(capacity), self._mesh
        return needed > _USABLE_MEMORY * device_memory(mesh) * (mesh.size if mesh else 1)


def uncut_bytes(spec: CacheSpec, policy: Policy | None, held: int, time: int) -> int:
    """Returns the bytes of a row's layers before eviction, or 0 if each layer is cut in turn."""
    if not (policy and policy.cuts_after_last_layer):
        return 0
    slots = prompt_slots(policy, int(held), None, time)
    return sum(slots * x.groups * x.slot_bytes for x in spec.layers if not x.window)


def filled_bound(filled: int, capacity: int) -> int:
    """Rounds up how much of the cache a chunk must read. Each result is compiled once."""
    bound = power_of_two(int(filled), _MIN_READ_SLOTS)
    return int(filled and (bound if 4 * bound < capacity else max(capacity, 1)))


class NotFiniteError(KvlabError):
    """The model or the policy, and not the prompt, is at fault."""


def not_finite(cache: Cache | None) -> NotFiniteError:
    """Returns the error for logits that are NaN or infinite, with their likely cause."""
    if cache and cache.policy_state and fetch(cache.policy_state.had_nan_scores).any():
        return NotFiniteError(
            f"{type(cache.policy).__name__}.score gave NaN for tokens that it could evict. Check "
            "its arithmetic, such as a division by zero, and then the model's weights."
        )
    return NotFiniteError(
        "The logits are NaN or infinite. Check the model's weights, or try --dtype float32."
    )


@jax.jit
@follows_mesh
def _placed(known: Array, prompt_lengths: Array, budgets: Array | None) -> tuple[Array, Any]:
    """Returns the prompts' lengths and budgets, sharded like the cache's own."""
    return constrained((jnp.maximum(known, prompt_lengths), budgets))
