"""Random eviction, independent for each layer and KV head (arXiv 2609.03430)."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.configs.fields import check_seed
from kvlab.retention.base import Scores, Slots, register
from kvlab.retention.budgets import clip
from kvlab.retention.policies.periodic import PeriodicPolicy


@register("random")
@dataclass(frozen=True, kw_only=True)
class RandomEviction(PeriodicPolicy):
    """Keeps the sinks, the latest tokens, and a random sample of the others in each KV head.

    The heads draw independently, so a token that one loses usually survives in another. No draw
    depends on a row's place in the batch. The paper's method also sets `keep_prompt`.

    From arXiv 2609.03430. The default window is 64, or a quarter of the budget if that is less.
    """

    sinks: int = 4
    seed: int = 0  # of the draws, which do not depend on the sampling seed

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed)

    def layer_memory(self, memory: None, layer: int) -> np.int32:
        return np.int32(layer)

    def score(self, slots: Slots) -> Scores:
        key = jax.random.fold_in(jax.random.key(self.seed), slots.memory)

        def draw(*counters: Array) -> Array:
            return jax.random.uniform(functools.reduce(jax.random.fold_in, counters, key))

        groups = jnp.arange(slots.positions.shape[1])[:, None]
        return jnp.vectorize(draw)(groups, slots.now, slots.positions)

    def default_window(self, room: Any) -> Any:
        return clip(room // 4, 0, 64)
