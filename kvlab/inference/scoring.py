"""Teacher-forced scoring: the log-probability of each given token after those before it."""

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kvlab.inference.prompts import bucket, padded
from kvlab.inference.requests import CacheUsage
from kvlab.inference.runner import Runner, not_finite
from kvlab.inference.step import decodes_from_host, step
from kvlab.inference.two_caches.choosing import usage_of
from kvlab.inference.two_caches.scoring import predictions
from kvlab.model.cache import Cache, most_filled
from kvlab.model.cache_spec import CacheSpec
from kvlab.model.decoder import Decoder
from kvlab.model.head import Head
from kvlab.model.losses import TokenScores, kl_divergence, scores_of, token_scores
from kvlab.model.packing import reorder
from kvlab.model.split import SplitModel
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import follows_mesh
from kvlab.retention.budgets import tokens_in
from kvlab.retention.two_caches import TwoCachePolicy


class Reference(NamedTuple):
    """The predictions that a KL divergence is taken from, before their output head."""

    head: Head
    hidden: Float[Array, "batch target width"]


class Scored(NamedTuple):
    """Past a row's count of targets, its scores are 0."""

    scores: TokenScores
    kl: Float[Array, " batch"]  # summed over its targets; 0 without a reference
    peak_slots: Int[Array, ""]


ScoringState = tuple[Scored, Array, Cache]


def score_tokens(
    runner: Runner,
    prompts: Sequence[np.ndarray],
    continuations: Sequence[np.ndarray],
    budgets: np.ndarray | None = None,
) -> tuple[list[TokenScores], CacheUsage]:
    """Scores each token of one batch of continuations, given their prompts.

    Under a policy or a cache dtype it decodes, so that each token sees only what was kept, as it
    was stored. `budgets` is as for `decode_and_score`.
    """
    model, counts = runner.model, np.array([len(x) for x in continuations], np.int32)
    targets, is_target = padded(continuations, bucket(int(counts.max())))
    fed = [np.concatenate([x, y[:-1]]) for x, y in zip(prompts, continuations, strict=True)]
    model.check_length(longest := max(map(len, fed)))
    tokens, real = padded(fed, bucket(longest))
    for rows in (tokens, targets):
        model.check_inputs(rows, np.ones_like(rows))  # type: ignore[arg-type]
    if runner.spec.is_exact and runner.prefill_chunk is None:
        hidden = (runner.experts or _hidden_states)(model, tokens, real.astype(np.int32))[0]
        found = _scores_after(model, hidden, np.array([len(x) - 1 for x in prompts]), targets)
        usage = full_cache_usage(runner.spec, longest, *tokens.shape)
        if not np.isfinite(fetch(found.log_probability)[is_target]).all():
            raise not_finite(None)
    else:
        (found, *_), usage = decode_and_score(runner, prompts, targets, counts, budgets=budgets)
    each = zip(*map(fetch, found), counts, strict=True)
    return [TokenScores(x[:count], y[:count]) for x, y, count in each], usage


def decode_and_score(
    runner: Runner,
    prompts: Sequence[np.ndarray],
    targets: np.ndarray,
    counts: np.ndarray,
    reference: Reference | None = None,
    budgets: np.ndarray | None = None,
) -> tuple[Scored, CacheUsage]:
    """Prefills the prompts, and then feeds each row its first `counts` targets one at a time.

    `budgets` gives each row its own number of tokens, in place of the policy's share of its prompt.
    """
    model, spec, lengths = runner.model, runner.spec, np.array([len(x) for x in prompts])
    capacity = runner.decoding_capacity(lengths, targets.shape[1], evicts=budgets is None)
    if budgets is not None:  # with room for a row without padding, so that one shape compiles
        assert spec.policy is not None
        widest = np.r_[budgets, tokens_in(spec.policy.budget, targets.shape[1] + 1)]
        capacity = np.minimum(capacity, spec.budgets(np.r_[lengths, lengths.max()], widest).max(0))
    logits, cache, prefill_bytes = runner.prefill(prompts, capacity, budgets=budgets)
    if isinstance(spec.policy, TwoCachePolicy):
        division, row = spec.policy.division(lengths, budgets), int(np.argmax(lengths + counts))
        usage = usage_of(cache, division, row, int(lengths[row] + counts[row]) - 1)
        later = predictions(runner.parts, cache, division, targets, counts)
        scored = _scores_of_each(
            chain([(logits, 0 * counts, counts > 0)], later), targets, reference
        )
        return scored, usage._replace(prefill_cache_bytes=prefill_bytes)
    if decodes_from_host(parts := runner.parts, runner.experts):
        carry = (_nothing_scored(targets), logits, cache)
        inputs = parts, targets, counts, reference, runner.experts
        for index in range(counts.max()):
            carry = _score_and_feed(*inputs, index, carry)
        scored, _, cache = carry
    else:
        scored, _, cache = _compiled(model, targets, counts, reference, logits, cache)
    if not np.isfinite(fetch(scored.scores.log_probability)).all():
        raise not_finite(cache)
    tokens = int(fetch(scored.peak_slots))
    largest = spec.budgets(lengths, budgets)[np.argmax(lengths if budgets is None else budgets)]
    needed = spec.row_bytes(np.minimum(tokens, largest))
    return scored, CacheUsage(tokens, needed, cache.nbytes, prefill_bytes)


def full_cache_usage(spec: CacheSpec, longest: int, rows: int, width: int) -> CacheUsage:
    """Returns the cache that decoding would take. Scoring with a full cache allocates none."""
    tokens = max(max(x, default=0) for x in spec.head_capacities(longest))
    return CacheUsage(tokens, spec.bytes_for(longest), rows * spec.bytes_for(width))


_hidden_states = jax.jit(Decoder.hidden_states)


@jax.jit
def _scores_after(
    model: Decoder, hidden: Array, last_of_prompt: Array, targets: Array
) -> TokenScores:
    index = last_of_prompt[:, None] + jnp.arange(targets.shape[1])
    return token_scores(model, reorder(hidden, jnp.minimum(index, hidden.shape[1] - 1)), targets)


@functools.partial(jax.jit, donate_argnums=5)
@follows_mesh
def _compiled(
    model: Decoder, targets: Array, counts: Array, reference: Reference | None, *start: Any
) -> ScoringState:
    feed = functools.partial(_score_and_feed, model, targets, counts, reference, None)
    return jax.lax.fori_loop(0, counts.max(), feed, (_nothing_scored(targets), *start))


def _scores_of_each(
    found: Iterable[Any], targets: np.ndarray, reference: Reference | None
) -> Scored:
    """Scores the targets from logits, each with its index in every row and the rows that count."""
    scored, no_slots = _nothing_scored(targets), np.zeros(1, np.int32)
    for logits, index, rows in found:
        token = targets[np.arange(len(index)), index.clip(0, targets.shape[1] - 1)]
        scored = _with_scores(scored, logits, token, index, index + rows, reference, no_slots)
    if not np.isfinite(fetch(scored.scores.log_probability)).all():
        raise not_finite(None)
    return scored


def _nothing_scored(targets: Any) -> Scored:
    scores = TokenScores(jnp.zeros(targets.shape), jnp.zeros(targets.shape, bool))
    return Scored(scores, jnp.zeros(len(targets)), jnp.int32(0))


def _score_and_feed(
    model: Decoder | SplitModel,
    targets: Any,
    counts: Any,
    reference: Reference | None,
    experts: ExpertCache | None,
    index: Any,
    carry: ScoringState,
) -> ScoringState:
    scored, logits, cache = carry
    token = targets[:, index]
    scored = _with_scores(scored, logits, token, index, counts, reference, most_filled(cache))
    real = (index + 1 < counts)[:, None]
    return scored, *step(model, cache, token[:, None], real, experts=experts)


@jax.jit
@follows_mesh
def _with_scores(
    scored: Scored,
    logits: Array,
    token: Array,
    index: Array,
    counts: Array,
    reference: Reference | None,
    slots: Array,
) -> Scored:
    (scores, kl, peak), is_target = scored, index < counts
    at = np.s_[:, index] if index.ndim == 0 else (jnp.arange(len(index)), index)

    def with_column(column: Array, so_far: Array) -> Array:
        return so_far.at[at].set(jnp.where(is_target, column, so_far[at]))

    scores = jax.tree.map(with_column, scores_of(logits, token), scores)
    if reference is not None:
        original = reference.head(reference.hidden[at])
        kl += jnp.where(is_target, kl_divergence(original, logits), 0)
    return Scored(scores, kl, jnp.maximum(peak, slots.max()))
