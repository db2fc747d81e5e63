"""What the trainers of eviction predictors share: batches of labelled tokens, and their quality."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

StoredRow = TypeVar("StoredRow")  # where one row of a batch is on disk


@dataclass(frozen=True)
class Quality:
    """How well predicted importance agrees with the labels on held-out text."""

    rank_correlation: float  # Spearman's, within a sequence; the mean over sequences
    top_recall: float  # the share of the true top 20% in the predicted top 20%

    @classmethod
    def of(cls, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> "Quality":
        """Compares each sequence's labels with its predictions."""
        from scipy.stats import spearmanr

        correlations, recalls = [], []
        for true, guessed in pairs:
            top, varies = max(len(true) // 5, 1), np.ptp(true) and np.ptp(guessed)
            correlations.append(spearmanr(true, guessed).statistic if varies else 0.0)
            recalls.append(np.isin(np.argsort(-true)[:top], np.argsort(-guessed)[:top]).mean())
        return cls(float(np.mean(correlations)), float(np.mean(recalls)))


@dataclass(frozen=True)
class Batches(Generic[StoredRow]):
    """A `Task`'s batches for training and validation. `stack` reads rows, and pads for None."""

    train_rows: Sequence[StoredRow]
    held_out_rows: Sequence[StoredRow]
    stack: Callable[[Sequence[StoredRow | None]], Any]
    batch_size: int
    seed: int

    def train(self, start: int, rows: Sequence[int]) -> Iterator[Any]:
        import grain

        shuffled = grain.MapDataset.source(self.train_rows).shuffle(self.seed).repeat()
        for step in itertools.count(start):
            yield self.stack([shuffled[step * self.batch_size + row] for row in rows])

    def validation(self, size: int, rows: Sequence[int]) -> Iterator[Any]:
        every = self.held_out_rows
        for first in range(0, len(every), size):
            yield self.stack([every[first + x] if first + x < len(every) else None for x in rows])
