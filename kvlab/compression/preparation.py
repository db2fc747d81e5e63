"""Loads the text for `compress`, and collects the source model's calibration statistics on it."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.compression.calibration import Statistics, calibrate
from kvlab.compression.distillation import Distillation
from kvlab.compression.hybrid import LINEAR_VARIANTS
from kvlab.compression.sensitivity import scaled_by_trial
from kvlab.compression.text import Text, joined_rows, reaches_late_positions, with_bos
from kvlab.configs import io
from kvlab.configs.fields import check_count
from kvlab.data.corpus import Batch, Corpus, load_corpus
from kvlab.data.sources import Locations
from kvlab.errors import KvlabError
from kvlab.model.decoder import Decoder
from kvlab.model.mesh import check_batch
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.report.progress import progress_bar
from kvlab.train import batches

TOKENS_PER_CHANNEL = 4  # the fewest tokens per model channel that give a usable covariance
TOKENS_PER_BATCH = 1024
CALIBRATION_TOKENS = 16_384
_SAMPLED_BESIDE_DATA = 0.75
_LONGEST_DEFAULT_CONTEXT = 1024
_DISTILLING = {"learning_rate": 1.5e-4, "weight_decay": 0, "decay": "linear", "val_tokens": 2048}
_HYBRID_RATE = 3e-3  # new linear layers have much further to go than factorised ones


def prepare(
    model: Decoder,
    data: Locations | None,
    *,
    sampled_share: float | None = None,
    steps: int = 0,
    context: int | None = None,
    batch_size: int | None = None,
    changes: Mapping[str, Any] | None = None,
    seed: int = 0,
    progress: bool = False,
    samples: Path | None = None,
    method: str | None = None,
) -> Distillation:
    """Loads the text and sets up distillation, ignoring the model's own training settings.

    Nothing is sampled until it is needed. The folder `samples` then keeps it.
    """
    share = _checked_share(sampled_share, data)
    context = default_context(model) if context is None else context
    check_count("context", context, least=2)
    model.check_length(context)
    mesh = mesh_of(model)
    if batch_size is None:
        batch_size = batch_shards(mesh) * max(TOKENS_PER_BATCH // context, 1)
    train = {"steps": max(steps, 1), "batch_size": batch_size, "warmup_steps": steps // 10}
    rate = {"learning_rate": _HYBRID_RATE} if method in LINEAR_VARIANTS else {}
    defaults = {"context": context, "train": _DISTILLING | train | rate}
    config = io.from_dict(io.flatten(defaults) | dict(changes or {}))
    check_batch(config.train.batch_size, context, mesh)
    tokenizer, given = model.require_tokenizer(), None
    if data is not None or share < 1:
        least = max(0 if share else TOKENS_PER_CHANNEL * model.config.width, context + 1)
        given = with_bos(load_corpus(data, config, tokenizer, least))
        model.check_inputs(np.array([[given.largest_id]]))
    text = Text(model, given, share, context, samples, progress)
    return Distillation(model, text, config.train, seed, progress)


def _checked_share(share: float | None, data: Locations | None) -> float:
    if share is None:
        return 1.0 if data is None else _SAMPLED_BESIDE_DATA
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise KvlabError(f"--sampled-share must be a number from 0 to 1, not {share!r}.")
    return float(share)


def default_context(model: Decoder) -> int:
    return min(model.config.context, _LONGEST_DEFAULT_CONTEXT)


class Calibration:
    """About `tokens` of text, and each layer's statistics on it. Both are made when first used.

    A conversion gives up the positions that it does not see. So documents or rows that fall short
    of the text's context, or of `length`, are joined.
    """

    def __init__(self, text: Text, tokens: int, seed: int, length: int = 0) -> None:
        self.text, self.seed, self._mesh = text, seed, mesh_of(text.model)
        self._length = max(length, text.context)
        self._rows_to_join = -(-self._length // text.context)
        groups = max(TOKENS_PER_BATCH // text.context // self._rows_to_join, 1)
        self._size = batch_shards(self._mesh) * groups * self._rows_to_join
        tokens = max(tokens, 2 * text.context) if text.is_mixed else tokens
        self._count = -(-tokens // (self._size * text.context))
        self._local = batches.local_rows(self._size, self._mesh)

    @functools.cached_property
    def statistics(self) -> dict[int, Statistics]:
        """The Kronecker factors, scaled by each layer's measured sensitivity."""
        model, count = self.text.model, self._batch_count
        with progress_bar("Calibrating", count + 1, self.text.progress) as show:

            def shown() -> Iterator[Batch]:
                for done, batch in enumerate(self.one_pass(), start=1):
                    yield batch
                    show(done)

            statistics = calibrate(model, shown(), self.seed)
            show(count, "measuring each layer's sensitivity")
            # Each trial needs a forward pass, so it reads one batch. Sampled rows have every kind.
            first = next(self.batches())
            if self.text.sampled_share:
                first = self._placed(self._corpus.first_batch(self._size, self._local))
            statistics = scaled_by_trial(model, statistics, first)
            show(count + 1)
        return statistics

    def batches(self) -> Iterator[Batch]:
        """Yields the text for ever, on the model's devices."""
        yield from map(self._placed, self._read(self._local))

    def one_pass(self) -> Iterator[Batch]:
        return itertools.islice(self.batches(), self._batch_count)

    @functools.cached_property
    def _is_long_enough(self) -> bool:
        all_hosts_rows = itertools.islice(self._read(None), self._batch_count)
        return reaches_late_positions(all_hosts_rows, self._length)

    @functools.cached_property
    def _corpus(self) -> Corpus:
        return self.text.corpus(self._count * self._size, self.seed, repeat_given=False)

    @property
    def _batch_count(self) -> int:
        return min(self._count, -(-len(self._corpus.train) // self._size))

    def _read(self, rows: Sequence[int] | None) -> Iterator[Batch]:
        # A different seed from distillation's, so that distillation starts on other text.
        return self._corpus.train_batches(self._size, self.seed ^ 1, 0, rows)

    def _placed(self, batch: Batch) -> Batch:
        if self._is_long_enough:
            return batches.place(batch, self._size, self._mesh)
        joined = joined_rows(batch, self._rows_to_join, self._length)
        return batches.place(joined, self._size // self._rows_to_join, self._mesh)
