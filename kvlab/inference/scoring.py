"""Teacher-forced scoring: the log-probability of each given token after those before it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.errors import KvlabError
from kvlab.inference import budgeted
from kvlab.inference.budgeted import BudgetedCache, Forward
from kvlab.inference.prompts import bucket, padded, read_prompts
from kvlab.model.decoder import Decoder
from kvlab.model.losses import TokenScores, scores_of, token_scores
from kvlab.model.packing import reorder
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.hosts import fetch
from kvlab.retention import Policy


def score_continuations(
    model: Decoder,
    prompts: Sequence[np.ndarray],
    continuations: Sequence[np.ndarray],
    policy: Policy | None,
    experts: ExpertCache | None,
    prefill_chunk: int | None = None,
) -> list[TokenScores]:
    """Scores each token of one batch of continuations, given their prompts.

    Under an eviction policy it decodes step by step, so each token sees only what was retained.
    """
    counts = np.array([len(x) for x in continuations], np.int32)
    targets, _ = padded(continuations, bucket(int(counts.max())))
    fed = [np.concatenate([x, y[:-1]]) for x, y in zip(prompts, continuations, strict=True)]
    model.check_length(longest := max(map(len, fed)))
    tokens, real = padded(fed, bucket(longest))
    for rows in (tokens, targets):
        model.check_inputs(rows, np.ones_like(rows))  # type: ignore[arg-type]
    if policy is None and prefill_chunk is None:
        hidden = (experts or _hidden_states)(model, tokens, real.astype(np.int32))[0]
        found = _after(model, hidden, np.array([len(x) - 1 for x in prompts]), targets)
    else:
        room = targets.shape[1]
        logits, kept, _ = read_prompts(model, prompts, room, prefill_chunk, policy, experts)
        found = decoded(model, logits, kept, targets, counts, policy, experts)
    each = zip(*map(fetch, found), counts, strict=True)
    verdicts = [TokenScores(x[:count], y[:count]) for x, y, count in each]
    if not all(np.isfinite(x.log_probability).all() for x in verdicts):
        raise KvlabError("The logits are not finite. Check the weights, or try --dtype float32.")
    return verdicts


def decoded(
    model: Decoder,
    logits: Array,
    kept: BudgetedCache,
    targets: Any,
    counts: Any,
    policy: Policy | None,
    experts: ExpertCache | None,
) -> TokenScores:
    """Scores `targets` by teacher-forced decoding, starting from prefill's `logits` and cache.

    Past a row's count of targets, the result is 0.
    """
    if experts is None:
        return _compiled(model, logits, kept, targets, counts, policy)
    carry = (_nothing(targets), logits, kept)
    for index in range(counts.max()):
        carry = _score_and_feed(model, targets, counts, policy, experts, index, carry)
    return carry[0]


_hidden_states = jax.jit(Decoder.hidden_states)


@jax.jit
def _after(model: Decoder, hidden: Array, last_of_prompt: Array, targets: Array) -> TokenScores:
    index = last_of_prompt[:, None] + jnp.arange(targets.shape[1])
    return token_scores(model, reorder(hidden, jnp.minimum(index, hidden.shape[1] - 1)), targets)


@functools.partial(jax.jit, static_argnums=5)
def _compiled(
    model: Decoder,
    logits: Array,
    kept: BudgetedCache,
    targets: Array,
    counts: Array,
    policy: Policy | None,
) -> TokenScores:
    step = functools.partial(_score_and_feed, model, targets, counts, policy, Decoder.hidden_states)
    return jax.lax.fori_loop(0, counts.max(), step, (_nothing(targets), logits, kept))[0]


def _nothing(targets: Array) -> TokenScores:
    return TokenScores(jnp.zeros(targets.shape), jnp.zeros(targets.shape, bool))


def _score_and_feed(
    model: Decoder,
    targets: Array,
    counts: Array,
    policy: Policy | None,
    forward: Forward,
    index: Any,
    carry: tuple[TokenScores, Array, BudgetedCache],
) -> tuple[TokenScores, Array, BudgetedCache]:
    def note(column: Array, so_far: Array) -> Array:
        return so_far.at[:, index].set(jnp.where(index < counts, column, so_far[:, index]))

    so_far, logits, kept = carry
    token = targets[:, index]
    so_far = jax.tree.map(note, scores_of(logits, token), so_far)
    return so_far, *budgeted.step(model, kept, token, index + 1 < counts, policy, forward)
