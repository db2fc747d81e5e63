"""Finds where an answer starts, inside compiled code, however the marker is cut into tokens."""

import functools

import numpy as np

from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError


@functools.lru_cache(maxsize=4)
def automaton(marker: str, tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """[characters of the marker matched, token] -> matched after it. A whole match stays."""
    if not marker or not marker.isascii():
        raise KvlabError(f"--answer-marker must be ASCII text, such as ####, not {marker!r}.")

    def after(matched: int, text: str) -> int:
        if marker in (text := marker[:matched] + text):
            return len(marker)
        return next(n for n in range(len(marker) - 1, -1, -1) if text.endswith(marker[:n]))

    texts = [tokenizer.token_text(token) for token in range(vocab_size)]
    return np.array([[after(n, text) for text in texts] for n in range(len(marker) + 1)], np.int32)


def answer_start(table: np.ndarray, tokens: list[int]) -> int | None:
    """The index of the token that completes the marker."""
    matched = 0
    for index, token in enumerate(tokens):
        if (matched := table[matched, token]) == len(table) - 1:
            return index
    return None
