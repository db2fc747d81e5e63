"""Reads prompts into a cache, whole or in chunks, and sizes the cache for decoding."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.errors import KvlabError, advice
from kvlab.inference.prompts import bucket, padded
from kvlab.inference.step import Forward, compiled_step, step
from kvlab.kernels_pallas.blocks import slot_multiple
from kvlab.kernels_pallas.padding import power_of_two, round_up
from kvlab.model.cache import (
    Cache,
    Capacities,
    has_movable_rows,
    held_slots,
    record_of,
    recorded,
    resize,
    row_bytes,
    take_rows,
)
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of, require_memory
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import mesh_of

_LEAST_BOUND = 256  # slots; a finer bound would save less than it costs to compile


class Prefilled(NamedTuple):
    logits: Float[Array, "batch vocab"]
    cache: Cache
    peak_bytes: int  # of the cache while it read the prompts


def read_prompts(
    model: Decoder,
    prompts: Sequence[np.ndarray],
    start: Cache,
    capacity: Capacities,
    *,
    rows: Sequence[int] | None = None,
    chunk: int | None = None,
    forward: Forward | None = None,
    budgets: np.ndarray | None = None,
) -> Prefilled:
    """Reads each prompt after a copy of its row of `start`, which is left as it is.

    Args:
        start: What comes before the prompts, and their policy. It may be empty.
        capacity: The slots in the cache that is returned; see `decoding_capacity`.
        rows: Each prompt's row of `start`. By default the first.
        forward: Runs the layers from the host, for offloaded experts.
        budgets: Each row's tokens, in place of a share of its prompt. Only for scoring.
    """
    chosen = np.zeros(len(prompts), int) if rows is None else np.array(rows)
    policy, before = start.policy, record_of(start).take(chosen)
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    fed, held = before.fed + lengths, held_slots(start, before)
    longest = bucket(int(lengths.max()))
    size = min(chunk or longest, longest)
    rounded = bucket(int(held.max())) if held.any() else 0
    most = np.maximum(_largest_budgets(start, fed, bucket(int(fed.max()))), held)
    reading = np.maximum(np.minimum(rounded + longest - size, most) + size, _sinks(start))
    if held.any():  # a long prefix is then copied only once
        reading = np.maximum(reading, capacity)
    require_cache_memory(model, start, len(prompts), np.maximum(reading, capacity), size)
    if has_movable_rows(model, start):
        cache = take_rows(start, chosen, reading)
    else:
        reading = np.maximum(reading, capacity)
        cache = model.init_cache(
            len(prompts), int(reading.max()), policy=policy, cache_dtype=start.dtype
        )
    if cache.policy_state:  # a budget may depend on the whole prompt, from its first chunk on
        cache = _with_prompt_length(cache, fed.astype(np.int32), budgets)
    run: Any = functools.partial(step, forward=forward) if forward else compiled_step
    tokens, real = padded(prompts, round_up(int(lengths.max()), size))
    peak_bytes, logits = cache.nbytes, None
    for first in range(0, tokens.shape[1], size):
        piece, bound = (
            np.s_[:, first : first + size],
            filled_bound(np.minimum(held + first, most).max(), reading.max()),
        )
        latest, cache = run(model, cache, tokens[piece], real[piece].astype(np.int32), True, bound)
        logits = latest if logits is None else jnp.where(real[:, first, None], latest, logits)
    assert logits is not None
    return Prefilled(
        logits, recorded(resize(cache, capacity), before.after_reading(prompts)), peak_bytes
    )


def decoding_capacity(
    start: Cache, prompt_lengths: int | Sequence[int], new_tokens: int, prefix_length: int = 0
) -> np.ndarray:
    """Returns the slots that such sequences need, rounded up so that few shapes compile."""
    lengths = np.atleast_1d(prompt_lengths)
    longest, prefix_length = int(lengths.max()), int(prefix_length)
    apart = bucket(prefix_length) + bucket(longest)  # tighter after a document
    length = min(bucket(prefix_length + longest), apart)
    budgets = _largest_budgets(start, prefix_length + lengths, length)
    needed = round_up(length + round_up(int(new_tokens), 32), slot_multiple())
    return np.minimum(needed, np.maximum(budgets, _sinks(start)))


def _largest_budgets(cache: Cache, prompt_lengths: np.ndarray, rounded: int) -> np.ndarray:
    """Returns budgets that cover these prompts, and most others that round up to the same length.

    A kept prompt leaves less of a fixed budget to divide, so a head's can fall as prompts grow.
    """
    shortest = rounded // 2 if rounded <= 128 else rounded * 3 // 4
    return cache.budgets(np.r_[prompt_lengths, shortest, rounded]).max(axis=0)


def _sinks(cache: Cache) -> int:
    """Returns the slots that a policy rewrites when it moves its sinks, filled or not."""
    return cache.policy.sinks if cache.policy and cache.policy.moves_sinks else 0


def filled_bound(filled: int, capacity: int) -> int:
    """Rounds up how much of the cache a chunk must read. Each result is compiled once."""
    return int(filled and min(power_of_two(int(filled), _LEAST_BOUND), max(capacity, 1)))


def require_prefill_memory(model: Decoder, like: Cache, length: int, chunk: int | None) -> None:
    """Refuses a single prompt of at least this length, if it cannot be read."""
    at_once = min(chunk or length, length)
    held = np.minimum(length, like.budgets(np.array([length]))[0].astype(int) + at_once)
    require_cache_memory(model, like, 1, held, at_once)


def require_cache_memory(
    model: Decoder, like: Cache, rows: int, capacity: Capacities, tokens_at_once: int = 0
) -> None:
    remedy = advice(
        "lower --batch-size",
        "lower --max-new-tokens",
        "use --prefill-chunk, with a --policy if the cache is too large",
        "use shorter prompts",
    )
    parts = {"weights": bytes_of(model), "cache": rows * row_bytes(model, like, capacity)}
    if tokens_at_once:  # a block holds at least its input, that input's norm, and its output
        each = 3 * model.config.width * jnp.dtype(model.dtype).itemsize
        parts["activations"] = rows * tokens_at_once * each
    require_memory("Decoding", parts, mesh_of(model), remedy)


def not_finite(cache: Cache) -> KvlabError:
    """Returns the error for logits that are NaN or infinite, with their likely cause."""
    if cache.policy_state and fetch(cache.policy_state.had_nan_scores).any():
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
