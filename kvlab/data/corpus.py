"""Tokenised documents, split into training and validation, and packed into rows."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvlab.configs.config import Config
from kvlab.data.sources import DEFAULT_DATA, read_documents
from kvlab.data.tokenizers import Tokenizer, load_tokenizer
from kvlab.errors import KvlabError


class Batch(NamedTuple):
    tokens: Any
    segment_ids: Any
    targets: Any
    scored: Any  # false where the target is padding, or opens another document


class PackedRows:
    """Documents laid end to end and cut into rows, as a Grain source. The last row is padded."""

    def __init__(self, documents: Sequence[np.ndarray], context: int) -> None:
        self.context = context
        self.tokens = np.concatenate(documents)
        self.ends = np.cumsum([len(document) for document in documents])

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.context)

    def __getitem__(self, row: int) -> Batch:
        index = row * self.context + np.arange(self.context + 1)
        document = np.searchsorted(self.ends, index, side="right")
        ids = np.where(index < len(self.tokens), document - document[0] + 1, 0).astype(np.int32)
        tokens = self.tokens.take(index, mode="clip")
        return Batch(tokens[:-1], ids[:-1], tokens[1:], (ids[1:] == ids[:-1]) & (ids[1:] != 0))


@dataclass(frozen=True)
class Corpus:
    name: str
    tokenizer: Tokenizer
    train: PackedRows
    validation: PackedRows
    fingerprint: str  # of the tokens, so that the files may move

    def train_batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """Endless, reshuffled each epoch, and a function of the seed and the step alone."""
        import grain

        rows = grain.MapDataset.source(self.train).shuffle(seed).repeat()
        batches = rows.batch(batch_size, batch_fn=_stack)
        return (batches[step] for step in itertools.count(start))

    def validation_batches(self, batch_size: int, max_tokens: int) -> Iterator[Batch]:
        """Rows spread evenly over the held-out text, and the same at any batch size."""
        available = len(self.validation)
        count = min(available, max(max_tokens // self.validation.context, 1))
        for first in range(0, count, batch_size):
            chosen = range(first, min(first + batch_size, count))
            rows = [self.validation[i * available // count] for i in chosen]
            blank = Batch(*map(np.zeros_like, rows[0]))
            yield _stack(rows + [blank] * (batch_size - len(rows)))


def load_corpus(
    data: str | Path | None, config: Config, tokenizer: Tokenizer | None = None
) -> Corpus:
    name = DEFAULT_DATA if data is None else str(data)
    texts = read_documents(data, config.data.text_field)
    tokenizer = tokenizer or load_tokenizer(config.data.tokenizer)
    ending = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int32)
    documents = [np.concatenate([tokenizer.encode(text), ending]) for text in texts]
    train, held_out = _split(documents, config.data.val_share)
    if sum(map(len, train)) <= config.context or all(len(x) < 2 for x in held_out):
        raise KvlabError(
            f"{name} has only {sum(map(len, documents))} tokens: too few to fill a row of "
            f"{config.context} and hold some out. Add text, or lower `context`."
        )
    splits = [PackedRows(split, config.context) for split in (train, held_out)]
    digest = hashlib.sha256()
    for split in splits:
        digest.update(split.tokens.tobytes() + split.ends.tobytes())
    return Corpus(name, tokenizer, splits[0], splits[1], digest.hexdigest())


def _split(documents: list[np.ndarray], share: float) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Holds out whole documents, evenly spread. Of too few, it holds out each one's end."""
    period = round(1 / share)
    if len(documents) >= period:
        held_out = range(period // 2, len(documents), period)
        kept = [document for i, document in enumerate(documents) if i not in held_out]
        return kept, [documents[i] for i in held_out]
    pieces = [np.split(x, [len(x) - int(share * len(x))]) for x in documents]
    return [start for start, _ in pieces], [end for _, end in pieces]


def _stack(rows: Sequence[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))
