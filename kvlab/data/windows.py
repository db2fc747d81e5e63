"""Cuts documents into consecutive windows of tokens, for evaluation and calibration.

If the tokenizer starts a text with a beginning-of-sequence token (BOS), every window starts with
it: Llama and Gemma use it as an attention sink, and predict badly without it.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from kvlab.data.encoding import encode_document
from kvlab.data.sources import Document
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError

BETWEEN_DOCUMENTS = "\n\n"
_NO_TOKENS = np.empty(0, np.int32)


def cut_windows(
    tokenizer: Tokenizer,
    documents: Iterable[Document],
    context: int,
    budget: int | None,
    repeat_bos: bool = True,
) -> Iterator[np.ndarray]:
    """Yields windows of up to `context` tokens, and stops after `budget` tokens of the documents.

    Without `repeat_bos`, only a document's first window has BOS, as in older stored runs.
    """
    opening = tokenizer.added_ids[0] if repeat_bos else []
    for document in documents:
        tokens = _NO_TOKENS
        for part in encode_document(tokenizer, document):
            *whole, tokens = _split(np.concatenate([tokens, part[:budget]]), context, opening)
            yield from whole
            if budget is not None and (budget := budget - len(part)) <= 0:
                yield tokens
                return
        yield tokens


def full_windows(
    tokenizer: Tokenizer, documents: Iterable[Document], context: int, max_tokens: int | None
) -> Iterator[np.ndarray]:
    """Yields windows of exactly `context` tokens, as many as fit in `max_tokens`.

    A document that fills no window is joined to the next by a blank line. What is left of a longer
    one after its last full window is dropped.
    """
    count = None if max_tokens is None else max_tokens // context
    return itertools.islice(_full_windows(tokenizer, documents, context), count)


def _full_windows(
    tokenizer: Tokenizer, documents: Iterable[Document], context: int
) -> Iterator[np.ndarray]:
    opening, gap = tokenizer.added_ids[0], tokenizer.encode(BETWEEN_DOCUMENTS, False)
    tokens = _NO_TOKENS
    for document in documents:
        repeated, is_short = len(opening) if len(tokens) else 0, True
        for part in encode_document(tokenizer, document):
            *whole, tokens = _split(np.concatenate([tokens, part[repeated:]]), context, opening)
            yield from whole
            repeated, is_short = 0, is_short and not whole
        if len(tokens) == context:
            yield tokens
        tokens = np.concatenate([tokens, gap]) if is_short and len(tokens) < context else _NO_TOKENS


def _split(tokens: np.ndarray, context: int, opening: list[int]) -> list[np.ndarray]:
    """Cuts tokens that start with `opening` into windows that each do."""
    if len(tokens) <= context:
        return [tokens]
    if context <= len(opening):
        raise KvlabError(f"A window of {context} holds only the BOS tokens. Raise --context.")
    first, *later = np.split(tokens, range(context, len(tokens), context - len(opening)))
    return [first, *(np.concatenate([np.array(opening, np.int32), x]) for x in later)]
