"""Fits DynTS's predictor to labelled traces, and compares it with a position-only baseline."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.parallel.sharding import create
from kvlab.retention.policies.predictor import Predictor
from kvlab.train.loop import Task
from kvlab.train.tasks.dynts.labels import Labelled

ROW_TOKENS = 32
_POSITION_BINS = 256


@dataclass(frozen=True)
class Quality:
    """How well predicted importance agrees with the labels on held-out traces."""

    rank_correlation: float  # Spearman's, within a trace; the mean over traces
    top_recall: float  # the share of the true top 20% in the predicted top 20%


def rows_of(traces: Sequence[Labelled]) -> list[tuple[Labelled, int]]:
    """Splits traces into batch rows of `ROW_TOKENS` tokens, each as (trace, first token)."""
    return [(trace, start) for trace in traces for start in range(0, trace.length, ROW_TOKENS)]


def predictor_task(
    new: Callable[[], Predictor],
    train: Sequence[Labelled],
    held_out: Sequence[Labelled],
    batch_size: int,
    seed: int,
    mesh: Any,
) -> Task:
    """Returns the task of regressing each token's importance on its hidden state."""
    import grain

    shapes = jax.eval_shape(new)
    width = shapes.input_scale.shape[0]
    shuffled = grain.MapDataset.source(rows_of(train)).shuffle(seed).repeat()

    def stack(rows: Sequence[tuple[Labelled, int] | None]) -> tuple[np.ndarray, np.ndarray]:
        """Returns a batch of hidden states and targets. A target of -1 marks padding."""
        hidden = np.zeros((len(rows), ROW_TOKENS, width), np.float32)
        targets = np.full(hidden.shape[:2], -1, np.float32)
        for index, row in enumerate(rows):
            if row is not None:
                x, y = row[0].read(row[1], ROW_TOKENS)
                hidden[index, : len(x)], targets[index, : len(y)] = x, y
        return hidden, targets

    def init() -> Predictor:
        sample = np.concatenate([trace.read(0, 256)[0] for trace in train[:64]])
        predictor = new()
        predictor.input_scale[...] = 1 / (np.sqrt(np.mean(sample**2, axis=0)) + 1e-6)
        return predictor

    def train_batches(start: int, rows: Sequence[int]) -> Iterator[Any]:
        for step in itertools.count(start):
            yield stack([shuffled[step * batch_size + row] for row in rows])

    def validation_batches(size: int, rows: Sequence[int]) -> Iterator[Any]:
        every = rows_of(held_out)
        for first in range(0, len(every), size):
            yield stack([every[first + row] if first + row < len(every) else None for row in rows])

    return Task(
        label="predictor",
        shapes=shapes,
        init=lambda: create(init, mesh),
        loss=squared_error,
        train_batches=train_batches,
        validation_batches=validation_batches,
        description={},
        tokens_per_row=ROW_TOKENS,
        flops_per_token=6 * sum(layer.kernel.size for layer in shapes.layers),
    )


def squared_error(predictor: Predictor, batch: Any, remat: bool) -> tuple[Array, dict[str, Array]]:
    hidden, targets = batch
    loss = jnp.sum((predictor(hidden) - targets) ** 2, where=targets >= 0)
    return loss, {"loss": loss, "count": jnp.sum(targets >= 0)}


def predictor_quality(predictor: Predictor, traces: Sequence[Labelled]) -> Quality:
    predict = jax.jit(Predictor.__call__)

    def guess(trace: Labelled) -> np.ndarray:
        hidden = np.pad(trace.read()[0], ((0, -trace.length % ROW_TOKENS), (0, 0)))
        rows = hidden.reshape(-1, ROW_TOKENS, hidden.shape[1])
        return np.concatenate([predict(predictor, row) for row in rows])[: trace.length]

    return _quality(guess, traces)


def position_quality(train: Sequence[Labelled], traces: Sequence[Labelled]) -> Quality:
    """Scores a baseline that predicts the mean training label at each thinking position."""
    step = -(-max(trace.length for trace in train) // _POSITION_BINS)
    sums, counts = np.zeros(_POSITION_BINS), np.zeros(_POSITION_BINS)
    for trace in train:
        np.add.at(sums, bins := np.arange(trace.length) // step, trace.read()[1])
        np.add.at(counts, bins, 1)
    seen = np.flatnonzero(counts)
    means = sums[seen] / counts[seen]
    return _quality(
        lambda x: np.interp(np.arange(x.length), (seen + 0.5) * step - 0.5, means), traces
    )


def _quality(guess: Callable[[Labelled], np.ndarray], traces: Sequence[Labelled]) -> Quality:
    from scipy.stats import spearmanr

    correlations, recalls = [], []
    for trace in traces:
        true, guessed, top = trace.read()[1], guess(trace), max(trace.length // 5, 1)
        varies = np.ptp(true) and np.ptp(guessed)
        correlations.append(spearmanr(true, guessed).statistic if varies else 0.0)
        recalls.append(np.isin(np.argsort(-true)[:top], np.argsort(-guessed)[:top]).mean())
    return Quality(float(np.mean(correlations)), float(np.mean(recalls)))
