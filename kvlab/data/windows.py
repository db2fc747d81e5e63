"""Cuts documents into consecutive windows of tokens, for evaluation and calibration."""

from collections.abc import Iterable, Iterator

import numpy as np

from kvlab.data.encoding import encode_document
from kvlab.data.sources import Document
from kvlab.data.tokenizers import Tokenizer


def cut_windows(
    tokenizer: Tokenizer, documents: Iterable[Document], context: int, budget: int | None
) -> Iterator[np.ndarray]:
    """Yields windows of up to `context` tokens, and stops reading after `budget` tokens in all."""
    for document in documents:
        tokens = np.empty(0, np.int32)
        for part in encode_document(tokenizer, document):
            tokens = np.concatenate([tokens, part[:budget]])
            *whole, tokens = np.split(tokens, range(context, len(tokens), context))
            yield from whole
            if budget is not None and (budget := budget - len(part)) <= 0:
                yield tokens
                return
        yield tokens
