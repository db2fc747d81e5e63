"""The learned eviction policy, whose scorer `kvlab train-policy` fits to a model."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from kvlab.attention import SoftmaxAttention
from kvlab.attention.summary import SummaryWeights
from kvlab.errors import KvlabError
from kvlab.retention.base import (
    Allocation,
    Policy,
    Scores,
    Slots,
    check_switch,
    evicting_layers,
    register,
)
from kvlab.retention.budgets import clip
from kvlab.retention.policies.scorer import Scorer, aged, features, load_scorer

SINKS = 4
WINDOW = 32


def usual_window(room: Any) -> Any:
    return clip(room // 3, 0, WINDOW)


@register("learned")
@dataclass(frozen=True, kw_only=True)
class Learned(Policy):
    """Keeps, in each layer and KV head, the tokens that a small network expects to be used most.

    Each token is rated once, as it is cached, and its score then falls with its age.

    The default window is 32, or a third of the budget if that is less.

    A model whose softmax layers differ in their heads' shapes gets no summary slot. Under MLA and
    LRKV that slot holds whole keys and values.
    """

    predictor: str | Path | None = None  # the folder that `train_policy` wrote, or a hub name
    sinks: int = SINKS
    allocation: Allocation = "head"
    # Whether each head has a slot that stands in for the evicted tokens, if the scorer has one.
    summary: bool = field(default=True, repr=False)

    needs = frozenset({"layer_rating"})
    scores_compare = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_switch("summary", self.summary)
        if self.predictor is None:
            raise KvlabError(f"{self.name} needs a --predictor. Make one with kvlab train-policy.")

    def identity(self) -> list[Any]:
        # The repr leaves out `summary`, so the summary slot's weights stand for it here.
        arrays = jax.tree.leaves(self._scorer())
        weights = [hashlib.sha256(x.data).hexdigest() for x in arrays]
        return [repr(replace(self, predictor="")), weights]

    def begin(self, model: Any, batch: int) -> Scorer:
        scorer = self._scorer()
        if scorer.model != model.fingerprint():
            raise KvlabError(
                f"The scorer in {self.predictor} was trained for another model. Use that model, "
                "or make a scorer for this one with kvlab train-policy."
            )
        if scorer.layers != tuple(_groups(model)):
            raise KvlabError(
                f"The scorer in {self.predictor} is damaged: it lists other layers than the "
                "model's. Run kvlab train-policy again."
            )
        return scorer

    def budget_shares(self, model: Any) -> list[np.ndarray]:
        each = zip(self._scorer().shares, _groups(model).values(), strict=True)
        return [np.asarray(shares[:groups]) for shares, groups in each]

    def layer_memory(self, memory: Scorer, layer: int) -> tuple[Scorer, np.int32]:
        return memory, np.int32(memory.layers.index(layer))

    def rate_layer(
        self, memory: Any, layer: SoftmaxAttention, inputs: Array, positions: Array
    ) -> Array:
        rating = Scorer.of_layer(*memory).rate(features(layer, inputs, positions))
        return rating[..., : layer.independent_groups]

    def score(self, slots: Slots) -> Scores:
        decay = Scorer.of_layer(*slots.memory).decay[: slots.rating.shape[1], None]
        return aged(slots.rating, decay, slots.now - slots.positions)

    def summary_weights(self, memory: Any) -> SummaryWeights | None:
        scorer, place = memory
        return jax.tree.map(lambda x: x[place], scorer.summary)

    def default_window(self, room: Any) -> Any:
        return usual_window(room)

    def _scorer(self) -> Scorer:
        assert self.predictor is not None
        scorer = load_scorer(self.predictor)
        return scorer if self.summary else replace(scorer, summary=None)


def _groups(model: Any) -> dict[int, int]:
    return {i: x.independent_groups for i, x in evicting_layers(model).items()}
