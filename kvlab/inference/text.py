"""Turns a row's tokens into text as they come, and watches it for stop strings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvlab.data.tokenizers import Tokenizer


@dataclass(frozen=True)
class Output:
    text: str | None  # None without a tokenizer; it ends before a stop token or string
    tokens: list[int]  # the new ones, with the one that stopped the row
    finish_reason: Literal["stop", "length"]
    answer_evicted: bool = False  # under DynTS: the question and the answer filled the budget
    # Under a policy, the share of layers and heads in which each fed token is still cached.
    kept_share: list[float] | None = field(default=None, repr=False)


class Transcript:
    def __init__(
        self, tokenizer: Tokenizer | None, prompt: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._tokenizer, self._stop, self._shown = tokenizer, stop, 0
        # Some tokenizers drop a text's leading space, so tokens are decoded after a lead-in.
        self._lead = list(prompt[-4:])
        if tokenizer and tokenizer.decode(self._lead).endswith("\ufffd"):
            self._lead = []
        self.output = Output("" if tokenizer else None, [], "length")

    @property
    def stopped(self) -> bool:
        return self.output.finish_reason == "stop"

    def update(self, tokens: list[int], ends_in_stop_token: bool) -> None:
        """Takes all of the row's new tokens so far."""
        if self.stopped:
            return
        reason: Literal["stop", "length"] = "stop" if ends_in_stop_token else "length"
        if self._tokenizer is None:
            self.output = Output(None, tokens, reason)
            return
        text = self._decode(tokens[:-1] if ends_in_stop_token else tokens)
        if self._cuts(text):
            counts = range(len(self.output.tokens) + 1, len(tokens) + 1)
            tokens = next(tokens[:n] for n in counts if self._cuts(self._decode(tokens[:n])))
            text, reason = text[: min(self._cuts(self._decode(tokens)))], "stop"
        self.output = Output(text, tokens, reason)

    def unshown(self, final: bool) -> str:
        """New text, less what may yet turn out to be half a character or a stop string."""
        text = self.output.text or ""
        if not (final or self.stopped):
            text = text.rstrip("\ufffd")
            starts = (stop[:n] for stop in self._stop for n in range(len(stop)))
            text = text[: len(text) - max(map(len, filter(text.endswith, starts)), default=0)]
        new, self._shown = text[self._shown :], max(len(text), self._shown)
        return new

    def _decode(self, tokens: list[int]) -> str:
        assert self._tokenizer is not None
        lead, whole = map(self._tokenizer.decode, (self._lead, self._lead + tokens))
        return whole[len(lead) :] if whole.startswith(lead) else self._tokenizer.decode(tokens)

    def _cuts(self, text: str) -> list[int]:
        return [text.index(stop) for stop in self._stop if stop in text]
