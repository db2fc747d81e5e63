"""Reads equal windows of several kinds of text, for benchmarks that report each kind."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kvlab.configs.sections import DataConfig
from kvlab.data.sources import find_source
from kvlab.data.tokenizers import Tokenizer
from kvlab.data.windows import cut_windows
from kvlab.errors import KvlabError


def first_windows(
    tokenizer: Tokenizer, locations: Sequence[Path], context: int, count: int
) -> dict[str, np.ndarray]:
    """Returns the first `context` tokens of `count` documents from each location, by its stem.

    Shorter documents are skipped.
    """
    if len({x.stem for x in locations}) < len(locations):
        raise KvlabError("Each kind of text is named after its file, and two share a name.")
    kinds = {}
    for location in locations:
        documents = find_source(location, DataConfig()).documents()
        starts = (next(cut_windows(tokenizer, [x], context, context)) for x in documents)
        windows = list(itertools.islice((x for x in starts if len(x) == context), count))
        if len(windows) < count:
            raise KvlabError(
                f"{location} has {len(windows)} documents of at least {context} tokens, and "
                f"{count} are needed. Lower --windows or --context."
            )
        kinds[location.stem] = np.stack(windows)
    return kinds
