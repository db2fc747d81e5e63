"""`Runner`: a model and the kind of cache that it decodes from. It sizes and prefills caches."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.errors import KvlabError, advice
from kvlab.inference.prompts import bucket, padded
from kvlab.inference.step import compiled_step, step
from kvlab.kernels_pallas.blocks import slot_multiple
from kvlab.kernels_pallas.padding import power_of_two, round_up
from kvlab.model.cache import Cache, empty_cache, held_slots, record_of, recorded, resize, take_rows
from kvlab.model.cache_spec import CacheSpec, Capacities
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of, require_memory
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import mesh_of

_MIN_READ_SLOTS = 256  # a finer bound would save less than it costs to compile


class Prefilled(NamedTuple):
    logits: Float[Array, "batch vocab"]
    cache: Cache
    peak_bytes: int  # of the cache while it read the prompts


@dataclass(eq=False)
class Runner:
    """The settings that all of an `Engine`'s requests share, and the prefill that they imply."""

    model: Decoder
    spec: CacheSpec
    experts: ExpertCache | None = None  # if they are offloaded
    prefill_chunk: int | None = None
    extrapolate: bool = False  # whether sequences may pass the context that the model states

    def prefill(
        self,
        prompts: Sequence[np.ndarray],
        capacity: Capacities | None = None,
        *,
        prefix: Cache | None = None,
        rows: Sequence[int] | None = None,
        budgets: np.ndarray | None = None,
    ) -> Prefilled:
        """Reads each prompt into a row of a new cache, whole or in chunks.

        Args:
            capacity: The slots of the returned cache. By default, what the prompts need.
            prefix: What comes before the prompts. It is copied, and left as it is.
            rows: Each prompt's row of `prefix`. By default the row with the prompt's index.
            budgets: Each row's budget, in place of a share of its prompt. Only for scoring.
        """
        chosen = np.arange(len(prompts)) if rows is None else np.array(rows)
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        fed, held = lengths, np.zeros((1, 1), int)
        if prefix is not None:
            before = record_of(prefix).take(chosen)
            fed, held = before.fed + lengths, held_slots(self.spec, before)
        capacity = self.decoding_capacity(fed, 0) if capacity is None else capacity
        longest = bucket(int(lengths.max()))
        chunk = min(self.prefill_chunk or longest, longest)
        max_kept = np.maximum(self._max_budgets(fed, bucket(int(fed.max()))), held)
        before_last_chunk = (bucket(int(held.max())) if held.any() else 0) + longest - chunk
        slots = np.maximum(np.minimum(before_last_chunk, max_kept) + chunk, self._moved_sinks)
        if held.any():  # a long prefix is then copied only once
            slots = np.maximum(slots, capacity)
        self.require_memory(len(prompts), np.maximum(slots, capacity), chunk)
        if prefix is None:
            cache = empty_cache(self.model, self.spec, len(prompts), slots)
            before = record_of(cache)
        else:
            cache = take_rows(prefix, chosen, slots)
        if cache.policy_state:  # a budget may depend on the whole prompt, from its first chunk on
            cache = _with_prompt_length(cache, fed.astype(np.int32), budgets)
        run: Any = functools.partial(step, forward=self.experts) if self.experts else compiled_step
        tokens, real = padded(prompts, round_up(int(lengths.max()), chunk))
        peak_bytes, logits = cache.nbytes, None
        for first in range(0, tokens.shape[1], chunk):
            piece = np.s_[:, first : first + chunk]
            bound = filled_bound(np.minimum(held + first, max_kept).max(), slots.max())
            ids = real[piece].astype(np.int32)
            latest, cache = run(self.model, cache, tokens[piece], ids, True, bound)
            logits = latest if logits is None else jnp.where(real[:, first, None], latest, logits)
        assert logits is not None
        cache = recorded(resize(cache, capacity), before.after_reading(prompts))
        return Prefilled(logits, cache, peak_bytes)

    def decoding_capacity(
        self, prompt_lengths: Any, new_tokens: int, prefix_length: int = 0, evicts: bool = True
    ) -> np.ndarray:
        """Returns the slots that such sequences need, rounded up so that few shapes compile."""
        lengths = np.atleast_1d(prompt_lengths)
        longest, prefix_length = int(lengths.max()), int(prefix_length)
        # After a long document, rounding the two parts separately gives the smaller number.
        length = min(bucket(prefix_length + longest), bucket(prefix_length) + bucket(longest))
        needed = round_up(length + round_up(int(new_tokens), 32), slot_multiple())
        if not evicts:
            return np.array([[needed]])
        budgets = self._max_budgets(prefix_length + lengths, length)
        return np.minimum(needed, np.maximum(budgets, self._moved_sinks))

    def require_memory(self, rows: int, capacity: Capacities, tokens_at_once: int = 0) -> None:
        """Refuses a batch whose weights, cache and activations cannot fit on the device."""
        remedy = advice(
            "lower --batch-size",
            "lower --max-new-tokens",
            "use --prefill-chunk, with a --policy if the cache is too large",
            "use shorter prompts",
        )
        parts = {"weights": bytes_of(self.model), "cache": rows * self.spec.row_bytes(capacity)}
        if tokens_at_once:  # a block holds at least its input, that input's norm, and its output
            each = 3 * self.model.config.width * jnp.dtype(self.model.dtype).itemsize
            parts["activations"] = rows * tokens_at_once * each
        require_memory("Decoding", parts, mesh_of(self.model), remedy)

    def _max_budgets(self, prompt_lengths: np.ndarray, rounded: int) -> np.ndarray:
        """Returns budgets that cover these prompts, and most others that round to the same length.

        A kept prompt leaves less of a fixed budget to divide, so a head's can fall as prompts grow.
        """
        shortest = rounded // 2 if rounded <= 128 else rounded * 3 // 4
        return self.spec.budgets(np.r_[prompt_lengths, shortest, rounded]).max(axis=0)

    @property
    def _moved_sinks(self) -> int:
        """The slots that a policy overwrites when it moves its sinks, filled or not."""
        policy = self.spec.policy
        return policy.sinks if policy and policy.moves_sinks else 0


def filled_bound(filled: int, capacity: int) -> int:
    """Rounds up how much of the cache a chunk must read. Each result is compiled once."""
    return int(filled and min(power_of_two(int(filled), _MIN_READ_SLOTS), max(capacity, 1)))


def not_finite(cache: Cache | None) -> KvlabError:
    """Returns the error for logits that are NaN or infinite, with their likely cause."""
    if cache and cache.policy_state and fetch(cache.policy_state.had_nan_scores).any():
        return KvlabError(
            f"{type(cache.policy).__name__}.score gave NaN for tokens that it could evict. Check "
            "its arithmetic, such as a division by zero, and then the model's weights."
        )
    return KvlabError(
        "The logits are NaN or infinite. Check the model's weights, or try --dtype float32."
    )


@functools.partial(jax.jit, donate_argnums=0)
def _with_prompt_length(cache: Cache, length: Array, budgets: Array | None) -> Cache:
    assert cache.policy_state is not None
    length = jnp.maximum(cache.policy_state.prompt_length, length)
    state = replace(cache.policy_state, prompt_length=length, budget=budgets)
    return replace(cache, policy_state=state)
