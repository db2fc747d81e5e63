"""What an eviction policy stores beside the KV cache, apart from its statistics for each slot."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from kvlab.retention.base import Policy


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RatingMemory:
    """The pytree that `Policy.rate` carries, split into per-row arrays and shared ones.

    A row's own arrays move with that row. Shared ones, such as a predictor's weights, stay.
    """

    per_row: dict[int, Array]  # by their place among the pytree's leaves
    shared: dict[int, Array]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def begin(cls, policy: Policy, model: Any, batch: int) -> "RatingMemory":
        """An array is per row if its shape follows the batch size."""
        leaves, structure = jax.tree.flatten(policy.begin(model, batch))
        wider = jax.tree.leaves(policy.begin(model, batch + 1)) if leaves else []
        is_per_row = [np.shape(x) != np.shape(y) for x, y in zip(leaves, wider, strict=True)]
        return cls._split(leaves, is_per_row, structure)

    @property
    def value(self) -> Any:
        leaves = self.per_row | self.shared
        return jax.tree.unflatten(self.structure, [leaves[index] for index in sorted(leaves)])

    def updated(self, value: Any, rows: Bool[Array, " batch"]) -> "RatingMemory":
        """Takes the new value's per-row arrays only in the given rows."""
        leaves, structure = jax.tree.flatten(value)
        if structure != self.structure:  # a policy may make its state when it first rates
            return self._split(leaves, [jnp.shape(x)[:1] == rows.shape for x in leaves], structure)
        per_row = {i: jnp.where(rows, leaves[i].T, old.T).T for i, old in self.per_row.items()}
        return replace(self, per_row=per_row, shared={i: leaves[i] for i in self.shared})

    @classmethod
    def _split(cls, leaves: list[Any], is_per_row: list[bool], structure: Any) -> "RatingMemory":
        per_row = {index: x for index, x in enumerate(leaves) if is_per_row[index]}
        shared = {index: x for index, x in enumerate(leaves) if not is_per_row[index]}
        return cls(per_row, shared, structure)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PolicyState:
    """A policy's state for each row."""

    prompt_length: Int[Array, " batch"]  # up to the end of the latest prompt or turn
    lost_answer: Bool[Array, " batch"]  # whether a token with an infinite score was evicted
    had_nan_scores: Bool[Array, " batch"]
    observed: dict[int, dict[str, Array]]  # by layer: the latest "queries", the "sink_inputs"
    memory: RatingMemory
