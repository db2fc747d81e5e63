"""Detects the marker that starts an answer, under jit and however the marker is tokenised."""

import functools

import numpy as np

from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError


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
