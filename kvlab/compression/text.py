"""Mixes the user's text with the model's own samples for `compress`, and calibrates on it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kvlab.compression.calibration import Statistics, calibrate
from kvlab.compression.sensitivity import scaled_by_trial
from kvlab.data.corpus import Batch, Corpus, MixedRows, PackedRows, Rows, WeightedRows
from kvlab.data.mixed_text import mixed_sources
from kvlab.data.sources import Source
from kvlab.data.tokenizers import Tokenizer
from kvlab.data.windows import cut_windows
from kvlab.inference.self_sampling import sample_passages
from kvlab.model.decoder import Decoder
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.report.progress import progress_bar
from kvlab.train import batches

TOKENS_PER_CHANNEL = 4  # the fewest tokens per model channel that give a usable covariance
TOKENS_PER_BATCH = 1024
CALIBRATION_TOKENS = 16_384
_LONGEST_DEFAULT_CONTEXT = 1024
_PASSAGE_LENGTH = 128
_MOST_SAMPLED_TOKENS = 1 << 20  # a longer distillation reads them again
_LEAST_LATE_SHARE = 1 / 32  # of tokens in the last quarter of the positions; full rows have 1/4


@dataclass(frozen=True)
class Text:
    """Makes rows of `context` tokens, of which the model samples the given share."""

    model: Decoder
    given: Corpus | None
    sampled_share: float
    context: int
    folder: Path | None  # caches the samples
    progress: bool

    @property
    def is_mixed(self) -> bool:
        """Whether rows of both kinds are wanted, and so at least one of each."""
        return 0 < self.sampled_share < 1

    def corpus(self, rows: int, seed: int, repeat_given: bool) -> Corpus:
        """Returns `rows` training rows, or all of the user's if none are to be sampled.

        Without `repeat_given`, sampled rows make up for what the user's text lacks.
        """
        if self.given and not self.sampled_share:
            return self.given
        given = min(max(round(rows * (1 - self.sampled_share)), self.is_mixed), rows - 1)
        if self.given and not repeat_given:
            given = min(given, len(self.given.train))
        sampled = self._sampled(min(rows - given, -(-_MOST_SAMPLED_TOKENS // self.context)), seed)
        if self.given is None:
            train, tokenizer = MixedRows([(sampled, rows)]), self.model.require_tokenizer()
            return Corpus("sampled text", tokenizer, train, sampled, 0, "")
        parts = [(sampled, rows - given), (self.given.train, given)]
        return replace(self.given, train=MixedRows(parts))

    def held_out(self, tokens: int) -> dict[str, Corpus]:
        """Returns about `tokens` of held-out text of each kind. The user's is called "data"."""
        tokenizer, rows = self.model.require_tokenizer(), max(tokens // self.context, 1)
        kinds = {
            kind: _corpus_of(source, tokenizer, rows, self.context)
            for kind, source in mixed_sources().items()
        }
        kinds = {x: y for x, y in kinds.items() if y.largest_id < self.model.config.vocab_size}
        return ({"data": self.given} if self.given else {}) | kinds

    def _sampled(self, rows: int, seed: int) -> Rows:
        """Joins passages in a random order, so that every kind stands at every position."""
        length = min(_PASSAGE_LENGTH, self.context)
        count = -(-rows * self.context // length)
        passages = sample_passages(
            self.model, count, length, seed=seed, folder=self.folder, progress=self.progress
        )
        shuffled = np.random.default_rng(seed).permutation(passages)
        return _with_bos(_full_rows(shuffled, rows, self.context), self.model.require_tokenizer())


class Calibration:
    """About `tokens` of text, and each layer's statistics on it. Both are made when first used.

    A conversion is poor at positions that calibration does not reach. So documents or rows that are
    shorter than the text's context, or than `length`, are joined.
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
        """Whether enough of all hosts' tokens stand in the last quarter of the positions."""
        text = itertools.islice(self._read(None), self._batch_count)
        lengths = np.concatenate([np.bincount(row)[1:] for x in text for row in x.segment_ids])
        late = np.maximum(lengths - 3 * self._length // 4, 0)
        return late.sum() >= _LEAST_LATE_SHARE * lengths.sum()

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
        # Several rows become one document, with any padding last.
        batch = Batch(*(x.reshape(len(x) // self._rows_to_join, -1) for x in batch))
        order = np.argsort(batch.segment_ids == 0, axis=1, stable=True)[:, : self._length]
        batch = Batch(*(np.take_along_axis(x, order, axis=1) for x in batch))
        joined = batch._replace(segment_ids=np.minimum(batch.segment_ids, 1))
        return batches.place(joined, self._size // self._rows_to_join, self._mesh)


def calibration_context(model: Decoder) -> int:
    """Returns the default length of the rows that a conversion is calibrated and distilled on."""
    return min(model.config.context, _LONGEST_DEFAULT_CONTEXT)


def with_bos(corpus: Corpus) -> Corpus:
    """Returns the corpus with every row starting as a text does, with any BOS token."""
    train, validation = (_with_bos(x, corpus.tokenizer) for x in (corpus.train, corpus.validation))
    return replace(corpus, train=train, validation=validation)


def _with_bos(rows: Rows, tokenizer: Tokenizer) -> Rows:
    if isinstance(rows, WeightedRows):
        return replace(rows, parts=[(_with_bos(x, tokenizer), count) for x, count in rows.parts])
    opening = tokenizer.added_ids[0]
    return _RowsWithBos([(rows, len(rows))], opening) if opening else rows


@dataclass(frozen=True, repr=False)
class _RowsWithBos(MixedRows):
    """Rows that start with `opening`. A row from mid-text loses its last tokens to make room."""

    opening: list[int]

    def __getitem__(self, row: int) -> Batch:
        old, count = super().__getitem__(row), len(self.opening)
        if old.tokens[:count].tolist() == self.opening:
            return old
        new = Batch(*(np.concatenate([x[:1].repeat(count), x[:-count]]) for x in old))
        new.tokens[:count], new.scored[:count] = self.opening, False
        return new


def _corpus_of(source: Source, tokenizer: Tokenizer, rows: int, context: int) -> Corpus:
    windows = cut_windows(tokenizer, source.documents(), context, rows * context, repeat_bos=False)
    packed = _full_rows(np.concatenate(list(windows)), rows, context)
    return with_bos(Corpus(source.name, tokenizer, packed, packed, int(packed.tokens[:].max()), ""))


def _full_rows(tokens: np.ndarray, rows: int, context: int) -> PackedRows:
    """Makes each row one document, since positions start again with every document."""
    tokens = tokens.ravel()[: rows * context]
    return PackedRows(tokens, context * np.arange(1, rows + 1), context)
