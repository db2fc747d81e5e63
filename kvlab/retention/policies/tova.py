"""TOVA, token omission via attention (Oren et al., arXiv 2401.06104)."""

from dataclasses import dataclass
from typing import Any

from kvlab.kernels_pallas.online_softmax import softmax_with_sinks
from kvlab.retention.base import Scores, Slots, register
from kvlab.retention.policies.periodic import PeriodicPolicy


@register("tova")
@dataclass(frozen=True, kw_only=True)
class TOVA(PeriodicPolicy):
    """Keeps the latest token, and those that its query attends to most.

    Attention is averaged over all of a layer's heads, so they keep the same tokens. The paper
    evicts at every step, which is `interval=1`.

    From Oren et al., arXiv 2401.06104.
    """

    needs = frozenset({"queries"})
    scores_compare = True

    def score(self, slots: Slots) -> Scores:
        latest, filled = slots.logits[:, :, :, -1:], slots.filled[:, :, None, None]
        return softmax_with_sinks(latest, slots.sink_logits, filled).mean(axis=(1, 2))

    def default_window(self, room: Any) -> Any:
        return 1

    @property
    def queries_kept(self) -> int:
        return 1
