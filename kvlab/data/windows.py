"""Documents as consecutive windows of tokens."""

from collections.abc import Iterable, Iterator

import numpy as np

from kvlab.data.sources import Document
from kvlab.data.tokenizers import Tokenizer


def cut_windows(
    tokenizer: Tokenizer, documents: Iterable[Document], context: int, budget: int | None
) -> Iterator[np.ndarray]:
    for document in documents:
        tokens = tokenizer.encode("".join(document))[:budget]
        yield from np.split(tokens, range(context, len(tokens), context))
        if budget is not None and not (budget := budget - len(tokens)):
            return
