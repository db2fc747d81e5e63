"""How format 1 of the token files was tokenised, for the caches and runs that were made with it.

It added BOS and EOS even to a text that had them, and tokenised a large file's pieces apart.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from kvlab.data.sources import Document
from kvlab.data.tokenizers import ByteTokenizer, Tokenizer


def encode(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each piece's tokens with its document's number."""
    for number, document in enumerate(documents):
        for index, piece in enumerate(document):
            opening, closing = ([], []) if index else tokenizer.added_ids
            yield number, np.array([*opening, *tokenizer.encode(piece, False), *closing], np.int32)


def may_differ(documents: Iterable[Document], tokenizer: Tokenizer) -> bool:
    """Whether format 1 may give other tokens than today's. It tokenises nothing."""
    if isinstance(tokenizer, ByteTokenizer):
        return False
    opening, closing = tokenizer.added_ids
    starts = tuple(tokenizer.token_text(token).strip() for token in opening)
    ends = () if tokenizer.eos_id is None else tokenizer.token_text(tokenizer.eos_id).strip()
    for pieces in map(iter, documents):
        text = next(pieces).strip()
        if closing or text.startswith(starts) or text.endswith(ends) or next(pieces, ""):
            return True
    return False
