"""Feeds a model its own traces under a policy, and measures the KL divergence from the full cache.

DynTS can evict by its true labels here, as if its predictor were perfect. That tells a fault of the
labels or of the eviction rule from a fault of the predictor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kvlab
from kvlab.inference.engine import Engine
from kvlab.inference.prompts import padded
from kvlab.inference.scoring import Reference, feed_and_score
from kvlab.model.decoder import Decoder, head_of
from kvlab.retention import Policy
from kvlab.retention.base import Scores, Slots
from kvlab.train.tasks.dynts.labels import LabelledTrace, label


@dataclass(frozen=True, kw_only=True)
class GivenRatings(kvlab.DynTS):
    """Evicts as DynTS does, by ratings that `divergences` looks up by row and position."""

    predictor: str = "none"
    positions: int

    needs = frozenset[str]()
    rate = Policy.rate

    def begin(self, model: Any, batch: int) -> Any:
        return np.zeros((batch, self.positions), np.float32)

    def score(self, slots: Slots) -> Scores:
        rating = jax.vmap(lambda row, at: row[at])(slots.memory, slots.positions)
        return super().score(replace(slots, rating=rating))


class Divergences(NamedTuple):
    """Each trace's mean KL divergence per token, before and after its answer marker."""

    thinking: list[float]
    answer: list[float]  # the tokens whose attention the labels measure


class Traces:
    """Traces with their true labels, and the full cache's final hidden states."""

    def __init__(self, model: Decoder, traces: Sequence[LabelledTrace]) -> None:
        self.model, self.traces = model, traces
        self.importance = [label(model, x)["importance"] for x in traces]
        to_end = (x._replace(thinking=slice(x.thinking.start, len(x.tokens))) for x in traces)
        self.hidden = [label(model, x)["hidden"] for x in to_end]
        self.positions = max(len(x.tokens) for x in traces)

    def true_ratings(self) -> np.ndarray:
        """Returns each trace's labels by position. As in DynTS, the answer outranks them all."""
        found = np.zeros((len(self.traces), self.positions), np.float32)
        for row, trace, importance in zip(found, self.traces, self.importance, strict=True):
            row[trace.thinking], row[trace.thinking.stop :] = importance, np.inf
        return found

    def divergences(self, policy: Policy | None, ratings: np.ndarray | None = None) -> Divergences:
        prompts = [x.tokens[: x.thinking.start] for x in self.traces]
        replies = [x.tokens[x.thinking.start :] for x in self.traces]
        counts = np.array([*map(len, replies)], np.int32)
        # A token's state predicts the next token, and the first is predicted before any eviction.
        hidden = np.stack([np.pad(x, ((1, counts.max() - len(x)), (0, 0))) for x in self.hidden])
        engine = Engine.of(self.model, policy=policy)
        capacity = engine.decoding_capacity([*map(len, prompts)], counts.max())
        cache = engine.prefill(prompts, capacity).cache
        if ratings is not None and (state := cache.policy_state):
            memory = replace(state.memory, per_row={0: jnp.asarray(ratings)})
            cache = replace(cache, policy_state=replace(state, memory=memory))
        reference = Reference(head_of(self.model), jnp.asarray(hidden[:, :-1]))
        targets, _ = padded(replies, counts.max())
        scored, _, _ = feed_and_score(engine, cache, targets, counts, reference)
        found = Divergences([], [])
        for kl, count, labels in zip(np.asarray(scored.kl), counts, self.importance, strict=True):
            found.thinking.append(float(kl[1 : len(labels) + 1].mean()))
            found.answer.append(float(kl[len(labels) + 1 : count].mean()))
        return found
