"""The StreamingLLM eviction policy (Xiao et al., arXiv 2309.17453)."""

from dataclasses import dataclass
from typing import Any

from kvlab.configs.attention import FIX_FACTORS
from kvlab.errors import KvlabError
from kvlab.retention.base import Policy, Scores, Slots, check_switch, register

_MAX_MOVED_SINKS = 1 << 12


@register("streaming")
@dataclass(frozen=True, kw_only=True)
class StreamingLLM(Policy):
    """Keeps the attention sinks (the first tokens) and a sliding window of the latest tokens.

    With `by_slot`, as in the paper, attention sees no gap where tokens were evicted, so a rotary
    model can run past its trained length.

    From Xiao et al., arXiv 2309.17453.
    """

    sinks: int = 4
    by_slot: bool = False  # whether positions follow the cache rather than the text

    def __post_init__(self) -> None:
        super().__post_init__()
        check_switch("by_slot", self.by_slot)
        if self.moves_sinks and self.sinks > _MAX_MOVED_SINKS:
            raise KvlabError(
                "--by-slot recomputes its sinks at every step, and takes at most "
                f"{_MAX_MOVED_SINKS:,}. Lower --sinks."
            )
        if self.by_slot and self.keep_prompt:
            raise KvlabError(
                "--by-slot moves only the sinks, which would pass through a kept prompt. Leave out "
                "--by-slot or --keep-prompt."
            )

    def score(self, slots: Slots) -> Scores:
        return slots.positions

    @property
    def moves_sinks(self) -> bool:
        return self.by_slot and self.sinks > 0

    def begin(self, model: Any, batch: int) -> None:
        if self.by_slot and model.config.position_kind == "learned":
            raise KvlabError("Learned positions cannot be moved once cached. Leave out --by-slot.")
        scaling = model.config.rope_scaling
        if self.by_slot and scaling.llama_4_scaling_beta:
            raise KvlabError(
                "This model scales its queries by their position in the text, which --by-slot "
                "does not shorten. Leave out --by-slot."
            )
        if self.moves_sinks and scaling.switch_length:
            raise KvlabError(
                "LongRoPE chooses its factors by the length of the text, which --by-slot hides "
                f"from attention. {FIX_FACTORS}"
            )
