"""Teacher-forced scoring: the log-probability of each given token after those before it."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kvlab.attention import SlotCache
from kvlab.inference.prefilling import decoding_capacity, not_finite, read_prompts
from kvlab.inference.prompts import bucket, padded
from kvlab.inference.step import Forward, step
from kvlab.inference.usage import CacheUsage
from kvlab.model.cache import Cache, row_bytes, sequence_bytes
from kvlab.model.decoder import Decoder
from kvlab.model.head import Head
from kvlab.model.losses import TokenScores, kl_divergence, scores_of, token_scores
from kvlab.model.packing import reorder
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import follows_mesh
from kvlab.retention.budgets import tokens_in


class Reference(NamedTuple):
    """The predictions that a KL divergence is taken from, before their output head."""

    head: Head
    hidden: Float[Array, "batch target width"]


class Scored(NamedTuple):
    """Past a row's count of targets, its scores are 0."""

    scores: TokenScores
    kl: Float[Array, " batch"]  # summed over its targets; 0 without a reference
    peak_slots: Int[Array, ""]


Carry = tuple[Scored, Array, Cache]


def score_continuations(
    model: Decoder,
    prompts: Sequence[np.ndarray],
    continuations: Sequence[np.ndarray],
    empty: Cache,
    experts: ExpertCache | None,
    prefill_chunk: int | None = None,
    budgets: np.ndarray | None = None,
) -> tuple[list[TokenScores], CacheUsage]:
    """Scores each token of one batch of continuations, given their prompts.

    If the `empty` cache has a policy or is quantised it decodes, so that each token sees only what
    was kept, as it was stored. `budgets` is as for `score_by_decoding`.
    """
    counts = np.array([len(x) for x in continuations], np.int32)
    targets, is_target = padded(continuations, bucket(int(counts.max())))
    fed = [np.concatenate([x, y[:-1]]) for x, y in zip(prompts, continuations, strict=True)]
    model.check_length(longest := max(map(len, fed)))
    tokens, real = padded(fed, bucket(longest))
    for rows in (tokens, targets):
        model.check_inputs(rows, np.ones_like(rows))  # type: ignore[arg-type]
    if empty.policy is None and empty.dtype is None and prefill_chunk is None:
        hidden = (experts or _hidden_states)(model, tokens, real.astype(np.int32))[0]
        found = _after(model, hidden, np.array([len(x) - 1 for x in prompts]), targets)
        usage = usage_of_full_cache(model, empty, longest, *tokens.shape)
        if not np.isfinite(fetch(found.log_probability)[is_target]).all():
            raise not_finite(empty)
    else:
        (found, *_), usage = score_by_decoding(
            model, prompts, targets, counts, empty, experts, prefill_chunk, budgets=budgets
        )
    each = zip(*map(fetch, found), counts, strict=True)
    return [TokenScores(x[:count], y[:count]) for x, y, count in each], usage


def score_by_decoding(
    model: Decoder,
    prompts: Sequence[np.ndarray],
    targets: np.ndarray,
    counts: np.ndarray,
    empty: Cache,
    experts: ExpertCache | None,
    prefill_chunk: int | None = None,
    reference: Reference | None = None,
    budgets: np.ndarray | None = None,
) -> tuple[Scored, CacheUsage]:
    """Prefills the prompts, and then feeds each row its first `counts` targets one at a time.

    `budgets` gives each row its own number of tokens, in place of the policy's share of its prompt.
    """
    lengths, width = np.array([len(x) for x in prompts]), targets.shape[1]
    if budgets is None:
        capacity = decoding_capacity(empty, lengths.tolist(), width)
    else:  # with room for the share of a row without padding, so that one shape is compiled
        assert empty.policy is not None
        widest = np.r_[budgets, tokens_in(empty.policy.budget, width + 1)]
        capacity = np.minimum(
            decoding_capacity(replace(empty, policy=None), lengths.tolist(), width),
            empty.budgets(np.r_[lengths, lengths.max()], widest).max(axis=0),
        )
    logits, cache, _ = read_prompts(
        model, prompts, empty, capacity, chunk=prefill_chunk, forward=experts, budgets=budgets
    )
    if experts is None:
        scored, _, cache = _compiled(model, targets, counts, reference, logits, cache)
    else:
        carry = (_nothing(targets), logits, cache)
        for index in range(counts.max()):
            carry = _score_and_feed(model, targets, counts, reference, experts, index, carry)
        scored, _, cache = carry
    if not np.isfinite(fetch(scored.scores.log_probability)).all():
        raise not_finite(cache)
    tokens = int(fetch(scored.peak_slots))
    largest = empty.budgets(lengths, budgets)[np.argmax(lengths if budgets is None else budgets)]
    needed = row_bytes(model, cache, np.minimum(tokens, largest))
    return scored, CacheUsage(tokens, needed, cache.nbytes)


def usage_of_full_cache(
    model: Decoder, empty: Cache, longest: int, rows: int, width: int
) -> CacheUsage:
    """Returns what decoding would take. Scoring with a full cache is one pass, and needs none."""
    held = np.minimum(longest, empty.budgets(np.array([longest]))[0].max(axis=1))
    tokens = int(np.max(held * (np.array(empty.capacities) > 0)))
    return CacheUsage(
        tokens, sequence_bytes(model, empty, longest), rows * sequence_bytes(model, empty, width)
    )


_hidden_states = jax.jit(Decoder.hidden_states)


@jax.jit
def _after(model: Decoder, hidden: Array, last_of_prompt: Array, targets: Array) -> TokenScores:
    index = last_of_prompt[:, None] + jnp.arange(targets.shape[1])
    return token_scores(model, reorder(hidden, jnp.minimum(index, hidden.shape[1] - 1)), targets)


@functools.partial(jax.jit, donate_argnums=5)
@follows_mesh
def _compiled(
    model: Decoder, targets: Array, counts: Array, reference: Reference | None, *start: Any
) -> Carry:
    feed = functools.partial(
        _score_and_feed, model, targets, counts, reference, Decoder.hidden_states
    )
    return jax.lax.fori_loop(0, counts.max(), feed, (_nothing(targets), *start))


def _nothing(targets: Any) -> Scored:
    scores = TokenScores(jnp.zeros(targets.shape), jnp.zeros(targets.shape, bool))
    return Scored(scores, jnp.zeros(len(targets)), jnp.int32(0))


def _score_and_feed(
    model: Decoder,
    targets: Any,
    counts: Any,
    reference: Reference | None,
    forward: Forward,
    index: Any,
    carry: Carry,
) -> Carry:
    (scores, kl, peak), logits, cache = carry
    token, is_target = targets[:, index], index < counts

    def with_column(column: Array, so_far: Array) -> Array:
        return so_far.at[:, index].set(jnp.where(is_target, column, so_far[:, index]))

    scores = jax.tree.map(with_column, scores_of(logits, token), scores)
    if reference is not None:
        original = reference.head(reference.hidden[:, index])
        kl += jnp.where(is_target, kl_divergence(original, logits), 0)
    real = (index + 1 < counts)[:, None].astype(np.int32)
    logits, cache = step(model, cache, token[:, None], real, forward=forward)
    lengths = (x.lengths.max() for x in cache.layers if isinstance(x, SlotCache))
    return Scored(scores, kl, functools.reduce(jnp.maximum, lengths, peak)), logits, cache
