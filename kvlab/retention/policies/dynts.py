"""DynTS, dynamic thinking-token selection (Guo et al., arXiv 2601.18383)."""

import functools
import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.retention.base import PerRow, Policy, Scores, Slots, check_number, register
from kvlab.retention.policies.predictor import Predictor, check_predictor, load_predictor


class DynTSMemory(NamedTuple):
    predictor: Predictor
    automaton: Array
    matched: Array  # per row, how many characters of the answer marker have been matched


@register("dynts")
@dataclass(frozen=True, kw_only=True)
class DynTS(Policy):
    """Keeps the question, the answer, the latest tokens, and important reasoning tokens.

    A trained predictor estimates each reasoning token's importance to the answer. With
    `keep_prompt=False` it rates the question's tokens too.

    When the budget fills, `keep_share` of the other tokens stay, in all layers and heads alike.

    From Guo et al., arXiv 2601.18383. The default window is a third of the budget that the prompt
    leaves.
    """

    # The folder that `train_dynts` wrote, a hub name, or a loaded predictor.
    predictor: Predictor | str | Path | None = None
    keep_share: float = 0.4  # the share of the evictable tokens that stays at each eviction
    # The text at which the answer starts; None: the one that the predictor was trained with.
    answer_marker: str | None = None
    # What a rating loses with each token of age, so that stale tokens make way. The paper has 0.
    decay: float = 0.0

    needs = frozenset({"rating"})
    keeps_prompt = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.predictor is None:
            raise KvlabError("DynTS needs a --predictor. Make one with kvlab train-dynts.")
        check_number("--keep-share", self.keep_share, 0, 1)
        check_number("decay", self.decay, 0, 1)
        if self.keep_share == 1:
            raise KvlabError("--keep-share must be from 0 to below 1: 1 would evict nothing.")

    def _loaded(self) -> Predictor:
        given = self.predictor
        assert given is not None
        return check_predictor(given) if isinstance(given, Predictor) else load_predictor(given)

    def identity(self) -> list[Any]:
        predictor = self._loaded()
        weights = [
            hashlib.sha256(np.asarray(x).data).hexdigest() for x in jax.tree.leaves(predictor)
        ]
        # Without a decay, answers that were saved before it was a setting are still found.
        settings = re.sub(r", decay=0(\.0)?(?=[,)])", "", repr(replace(self, predictor="")))
        return [settings, predictor.answer_marker, weights]

    def begin(self, model: Any, batch: int) -> DynTSMemory:
        predictor = self._loaded()
        if predictor.model != model.fingerprint():
            raise KvlabError(
                "The predictor was trained for another model. Use that model, or make a predictor "
                "for this one with kvlab train-dynts."
            )
        if not (self.protects_prompt or predictor.rates_prompt):
            raise KvlabError(
                "This predictor was not trained on prompts, so it cannot rate their tokens. Leave "
                "out --no-keep-prompt, or make one with kvlab train-dynts --no-keep-prompt."
            )
        marker = self.answer_marker or predictor.answer_marker
        table = automaton(marker, model.require_tokenizer(), model.config.vocab_size)
        return jax.device_get(DynTSMemory(predictor, table, jnp.zeros(batch, jnp.int32)))  # type: ignore[arg-type]

    def rate(
        self, memory: DynTSMemory, hidden: Array, tokens: Array, in_prompt: bool
    ) -> tuple[Array, DynTSMemory]:
        if in_prompt:  # the prompt may quote the marker, which must not start the answer
            rating = jnp.zeros(tokens.shape) if self.protects_prompt else memory.predictor(hidden)
            return rating, memory._replace(matched=0 * memory.matched)
        matched = memory.automaton[memory.matched, tokens[:, 0]]
        answering = matched[:, None] == len(memory.automaton) - 1
        rating = jnp.where(answering, jnp.inf, memory.predictor(hidden))
        return rating, memory._replace(matched=matched)

    def score(self, slots: Slots) -> Scores:
        # An earlier turn's answer still ranks high, but evicting it loses none of this answer.
        highest = jnp.where(slots.positions < slots.prompt_length, np.finfo("f4").max, jnp.inf)
        return jnp.minimum(slots.rating - self.decay * (slots.now - slots.positions), highest)

    def default_window(self, room: Any) -> Any:
        return room // 3

    @property
    def at_once(self) -> None:
        return None

    def keep(self, slots: Slots) -> PerRow:
        def count(which: Array) -> Array:
            return jnp.sum((which & slots.filled)[:, :1], axis=2, keepdims=True)

        others = ~slots.protected
        share = jnp.floor(self.keep_share * count(others) + 1e-3).astype(jnp.int32)
        return count(slots.protected) + jnp.maximum(
            share, count(others & (self.score(slots) == jnp.inf))
        )


@functools.lru_cache(maxsize=4)
def automaton(marker: str, tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """Builds the transition table of a finite automaton that finds `marker` in a token stream.

    The state is the number of characters matched, and `table[state, token]` is the next state. The
    state of a full match is absorbing.
    """
    if not marker or not marker.isascii():
        raise KvlabError(f"--answer-marker must be ASCII text, such as ####, not {marker!r}.")

    def after(matched: int, text: str) -> int:
        if marker in (text := marker[:matched] + text):
            return len(marker)
        return next(n for n in range(len(marker) - 1, -1, -1) if text.endswith(marker[:n]))

    texts = [tokenizer.token_text(token) for token in range(vocab_size)]
    return np.array([[after(n, text) for text in texts] for n in range(len(marker) + 1)], np.int32)


def answer_start(table: np.ndarray, tokens: list[int]) -> int | None:
    """Returns the index of the token that completes the marker, or None if there is none."""
    matched = 0
    for index, token in enumerate(tokens):
        if (matched := table[matched, token]) == len(table) - 1:
            return index
    return None
