"""H2O, the heavy-hitter oracle eviction policy (Zhang et al., arXiv 2306.14048)."""

from dataclasses import dataclass
from typing import Any

from kvlab.retention.base import Policy, Scores, Slots, register


@register("h2o")
@dataclass(frozen=True, kw_only=True)
class H2O(Policy):
    """Keeps the heavy hitters (tokens with the most cumulative attention) and the latest tokens.

    From Zhang et al., arXiv 2306.14048. By default each kind gets half of the budget.
    """

    needs = frozenset({"mass"})
    scores_compare = True

    def score(self, slots: Slots) -> Scores:
        return slots.mass

    def default_window(self, room: Any) -> Any:
        return room // 2
