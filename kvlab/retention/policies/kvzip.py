"""KVzip (Kim et al., arXiv 2505.23416) and KVzap (Jegou and Jeblick, arXiv 2601.07891)."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array

from kvlab.attention import SoftmaxAttention
from kvlab.configs.fields import check_count
from kvlab.data import chat
from kvlab.retention.base import Allocation, Policy, Scores, Slots, register
from kvlab.retention.policies.learned import SINKS, Learned, usual_window
from kvlab.retention.policies.scorer import Scorer, features

# The paper's requests, on which its scores depend.
_REQUESTS = {
    "first": "\n\nRepeat the previous context exactly.",
    "later": "\n\nRepeat the part of the previous context exactly, starting with",
}
_MARK = "\u2063kvlab\u2063"


@register("kvzip")
@dataclass(frozen=True, kw_only=True)
class KVzip(Policy):
    """Asks the model to repeat each prompt, and keeps the tokens that it then attends to most.

    Generated tokens are not repeated, and so go first once they leave the window. In `perplexity`,
    where the text is decoded, it therefore acts as a sliding window. It needs a tokenizer, resident
    experts, and room in the model's context for one `piece` beside the prompt.

    From Kim et al., arXiv 2505.23416. Its heads have fixed shares, where the paper has one
    threshold for each document. The default window is 32, or a third of the budget if that is less.
    """

    sinks: int = SINKS
    allocation: Allocation = "head"
    piece: int = 2048  # tokens that are repeated at a time

    needs = frozenset({"rating"})
    scores_compare = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("piece", self.piece)

    @property
    def reread_piece(self) -> int:
        return self.piece

    def begin(self, model: Any, batch: int) -> dict[str, np.ndarray]:
        """Returns the tokens of the requests, and of the chat template around a user's turn."""
        tokenizer, before, after = model.require_tokenizer(), "", "\n"
        if template := tokenizer.chat_template:
            turn = [{"role": "user", "content": _MARK}]
            text = chat.render(template, turn, tokenizer.template_variables)
            before, _, after = text.partition(_MARK)
        texts = _REQUESTS | {"before": before, "after": after}
        return {name: tokenizer.encode(x, False).astype(np.int32) for name, x in texts.items()}

    def score(self, slots: Slots) -> Scores:
        return slots.rating

    def default_window(self, room: Any) -> Any:
        return usual_window(room)


@register("kvzap")
@dataclass(frozen=True, kw_only=True)
class KVzap(Learned):
    """Keeps the tokens with the highest predicted KVzip+ score, whatever their age.

    That prediction is one output of the learned policy's scorer, which learns from short
    quotations, where the paper's learns from whole repeated texts.

    From Jegou and Jeblick, arXiv 2601.07891. The default window is that of `Learned`, and the
    paper's is 128.
    """

    summary: bool = field(default=False, init=False, repr=False)

    def budget_shares(self, model: Any) -> None:  # type: ignore[override]
        return None

    def rate_layer(
        self, memory: Any, layer: SoftmaxAttention, inputs: Array, positions: Array
    ) -> Array:
        outputs = Scorer.of_layer(*memory).predict(features(layer, inputs, positions))
        return outputs[..., : layer.independent_groups, 1]

    def score(self, slots: Slots) -> Scores:
        return slots.rating
