"""H2O (Zhang et al., arXiv 2306.14048)."""

from dataclasses import dataclass
from typing import Any

from kvlab.retention.base import Policy, Scores, Slots, register


@register("h2o")
@dataclass(frozen=True, kw_only=True)
class H2O(Policy):
    """Keeps the tokens that have drawn the most attention so far, and the latest: half each."""

    needs = frozenset({"mass"})

    def score(self, slots: Slots) -> Scores:
        return slots.mass

    def default_window(self, room: Any) -> Any:
        return room // 2
