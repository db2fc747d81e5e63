"""The text that `compress` fits to: the user's, mixed with passages that the model samples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kvlab.data.corpus import Batch, Corpus, MixedRows, PackedRows, Rows, WeightedRows
from kvlab.data.mixed_text import mixed_sources
from kvlab.data.sources import Source
from kvlab.data.tokenizers import Tokenizer
from kvlab.data.windows import cut_windows
from kvlab.inference.self_sampling import sample_passages
from kvlab.model.decoder import Decoder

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
    folder: Path | None  # keeps the samples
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
        return _opened(_full_rows(shuffled, rows, self.context), self.model.require_tokenizer())


def with_bos(corpus: Corpus) -> Corpus:
    """Returns the corpus with every row starting as a text does, with any BOS token."""
    train, validation = (_opened(x, corpus.tokenizer) for x in (corpus.train, corpus.validation))
    return replace(corpus, train=train, validation=validation)


def _opened(rows: Rows, tokenizer: Tokenizer) -> Rows:
    if isinstance(rows, WeightedRows):
        return replace(rows, parts=[(_opened(x, tokenizer), count) for x, count in rows.parts])
    opening = tokenizer.added_ids[0]
    return _OpenedRows([(rows, len(rows))], opening) if opening else rows


@dataclass(frozen=True, repr=False)
class _OpenedRows(MixedRows):
    """Rows that start with `opening`. One that was cut from mid-text gives up its last tokens."""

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


def reaches_late_positions(batches: Iterator[Batch], length: int) -> bool:
    """Returns whether enough tokens stand in the last quarter of `length` positions."""
    lengths = np.concatenate([np.bincount(row)[1:] for x in batches for row in x.segment_ids])
    return np.maximum(lengths - 3 * length // 4, 0).sum() >= _LEAST_LATE_SHARE * lengths.sum()


def joined_rows(batch: Batch, count: int, length: int) -> Batch:
    """Makes every `count` rows one document of up to `length` tokens, with any padding last."""
    batch = Batch(*(x.reshape(len(x) // count, -1) for x in batch))
    order = np.argsort(batch.segment_ids == 0, axis=1, stable=True)[:, :length]
    batch = Batch(*(np.take_along_axis(x, order, axis=1) for x in batch))
    return batch._replace(segment_ids=np.minimum(batch.segment_ids, 1))
