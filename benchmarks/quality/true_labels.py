"""Feeds a model its own traces under a policy, and measures the KL divergence from the full cache.

DynTS can evict by its true labels here, as if its predictor were perfect. That tells a fault of the
labels or of the eviction rule from a fault of the predictor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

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


class Traces:
    """Traces with their true labels, and the full cache's final hidden states."""

    def __init__(self, model: Decoder, traces: Sequence[LabelledTrace]) -> None:
        self.model, self.traces = model, traces
        self.labels = [label(model, x) for x in traces]
        self.positions = max(len(x.tokens) for x in traces)

    def true_ratings(self) -> np.ndarray:
        """Returns each trace's labels by position."""
        found = np.zeros((len(self.traces), self.positions), np.float32)
        for row, trace, labels in zip(found, self.traces, self.labels, strict=True):
            row[trace.thinking] = labels["importance"]
        return found

    def divergences(self, policy: Policy | None, ratings: np.ndarray | None = None) -> list[float]:
        """Returns each trace's mean KL divergence per token, up to the start of its answer."""
        prompts = [x.tokens[: x.thinking.start] for x in self.traces]
        thoughts = [x.tokens[x.thinking.start : x.thinking.stop + 1] for x in self.traces]
        counts = np.array([*map(len, thoughts)], np.int32)
        # A token's state predicts the next token, and the first is predicted before any eviction.
        states = [((1, counts.max() - n), (0, 0)) for n in counts]
        hidden = np.stack(
            [np.pad(x["hidden"], y) for x, y in zip(self.labels, states, strict=True)]
        )
        engine = Engine.of(self.model, policy=policy)
        capacity = engine.decoding_capacity([*map(len, prompts)], counts.max())
        cache = engine.prefill(prompts, capacity).cache
        if ratings is not None and (state := cache.policy_state):
            memory = replace(state.memory, per_row={0: jnp.asarray(ratings)})
            cache = replace(cache, policy_state=replace(state, memory=memory))
        reference = Reference(head_of(self.model), jnp.asarray(hidden))
        targets, _ = padded(thoughts, counts.max())
        scored, _, _ = feed_and_score(engine, cache, targets, counts, reference)
        return (np.sum(scored.kl, axis=1) / (counts - 1)).tolist()
