"""Packs tokenised documents into rows, and shuffles the rows into training batches."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvlab.configs.config import Config
from kvlab.configs.fields import check_count
from kvlab.data import recall
from kvlab.data.dialogues import holds_dialogues
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.data.prepared import is_prepared, open_prepared
from kvlab.data.sources import Locations, as_locations, find_source
from kvlab.data.token_cache import cached_tokens
from kvlab.data.token_files import Split, StoredArray, TokenFiles, release
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError, advice
from kvlab.io.files import digest, is_remote

_REQUESTS_AT_ONCE = 32  # to a bucket


class Batch(NamedTuple):
    """Packed input tokens, their document ids, and their next-token targets."""

    tokens: Any
    segment_ids: Any
    targets: Any
    scored: Any  # false where the target is padding, or opens another document


@dataclass(frozen=True, repr=False)
class PackedRows:
    """A Grain source of documents, concatenated and cut into rows. The last row is padded."""

    tokens: StoredArray
    ends: np.ndarray
    context: int

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.context)

    def __getitem__(self, row: int) -> Batch:
        index = row * self.context + np.arange(self.context + 1)
        document = np.searchsorted(self.ends, index, side="right")
        ids = np.where(index < len(self.tokens), document - document[0] + 1, 0).astype(np.int32)
        read = np.asarray(self.tokens[int(index[0]) : int(index[-1]) + 1], np.int32)
        tokens = read.take(index - index[0], mode="clip")
        release(self.tokens, self.ends)
        return Batch(tokens[:-1], ids[:-1], tokens[1:], (ids[1:] == ids[:-1]) & (ids[1:] != 0))


class ChatRows:
    """A Grain source of rows of whole chats, without those that are longer than a row."""

    def __init__(self, split: Split, context: int) -> None:
        self.split, self.context = split, context
        self._starts, first = np.append(0, split.ends), 0
        self._rows: list[tuple[int, int]] = []  # each row's first chat, and the one after its last
        while first < len(split.ends):
            end = int(np.searchsorted(split.ends, self._starts[first] + context + 1, side="right"))
            if end > first:
                self._rows.append((first, end))
            first = max(end, first + 1)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Batch:
        first, end = self._rows[row]
        starts = self._starts[first : end + 1]
        index = np.arange(starts[0], starts[-1])
        span, (stored, _, marks) = slice(int(starts[0]), int(starts[-1])), self.split
        assert marks is not None
        tokens, ids, trained = padded = np.zeros((3, self.context + 1), np.int32)
        padded[:, : len(index)] = stored[span], np.searchsorted(starts, index, "right"), marks[span]
        release(stored, marks)
        return Batch(tokens[:-1], ids[:-1], tokens[1:], (ids[1:] == ids[:-1]) & (trained[1:] == 1))


@dataclass(frozen=True)
class RecallRows:
    """A Grain source of rows packed with generated recall examples. Only the answers are scored."""

    task: str
    split: str
    vocab: int
    context: int

    def __len__(self) -> int:
        return 2**31 - 1

    def __getitem__(self, row: int) -> Batch:
        rng, used = recall.random_for(self.split, row), 0
        tokens, ids, answers = np.zeros((3, self.context + 1), np.int32)
        while (free_tokens := self.context - used) >= recall.SHORTEST:
            length = min(int(rng.integers(recall.SHORTEST, self.context + 1)), free_tokens)
            example = recall.TASKS[self.task](rng, length, self.vocab)
            place = np.s_[used : (used := used + len(example.tokens))]
            tokens[place], answers[place], ids[place] = *example, ids.max() + 1
        return Batch(tokens[:-1], ids[:-1], tokens[1:], answers[1:] == 1)


@dataclass(frozen=True, repr=False)
class MixedRows:
    """A Grain source that concatenates several, taking `count` evenly spaced rows of each."""

    parts: Sequence[tuple["Rows", int]]  # (source, count)

    @property
    def context(self) -> int:
        return self.parts[0][0].context

    def __len__(self) -> int:
        return sum(count for _, count in self.parts)

    def __getitem__(self, row: int) -> Batch:
        for rows, count in self.parts:
            if row < count:
                return rows[row * len(rows) // count]
            row -= count
        raise IndexError(row)


@dataclass(frozen=True, repr=False)
class WeightedRows(MixedRows):
    """A mixture. Training shuffles and repeats each part by itself, and interleaves them."""

    weights: Sequence[float]

    @classmethod
    def of(cls, sources: Sequence["Rows"], weights: Sequence[float]) -> "WeightedRows":
        """Sizes the parts in proportion to `weights`, repeating rows so that none is left out."""
        pairs = list(zip(sources, weights, strict=True))
        scale = max(len(rows) / weight for rows, weight in pairs)
        return cls([(rows, max(round(scale * weight), 1)) for rows, weight in pairs], weights)


Rows = PackedRows | ChatRows | RecallRows | MixedRows


@dataclass(frozen=True)
class Corpus:
    """The training and validation rows of a dataset, with their tokenizer.

    A global batch is the same on any number of hosts. The methods' `rows` argument selects the
    rows of each batch that this host reads.
    """

    name: str
    tokenizer: Tokenizer
    train: Rows
    validation: Rows
    largest_id: int
    fingerprint: str
    is_remote: bool = False
    tokenization_version: int = TOKENIZATION_VERSION  # token files may be of an older one

    @property
    def identity(self) -> dict[str, Any]:
        """The hash and version that a run stores, so that it resumes only on the same tokens."""
        version = self.tokenization_version
        return {"data_hash": self.fingerprint[:16], "tokenization_version": version}

    def train_batches(
        self, batch_size: int, seed: int, start: int = 0, rows: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        """Yields endless batches, reshuffled each epoch. Each depends only on seed and step."""
        import grain

        def shuffled(source: Rows, number: int) -> Any:
            return grain.MapDataset.source(source).shuffle((seed + number) % 2**32).repeat()

        if isinstance(self.train, WeightedRows):
            parts = [shuffled(x, number) for number, (x, _) in enumerate(self.train.parts)]
            stream = grain.MapDataset.mix(parts, self.train.weights)
        else:
            stream = shuffled(self.train, 0)
        for step in itertools.count(start):
            yield self._read(stream, [step * batch_size + row for row in rows or range(batch_size)])

    def _read(self, source: Any, indices: list[int]) -> Batch:
        if not self.is_remote:
            return _stack([source[index] for index in indices])
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return _stack(list(pool.map(source.__getitem__, indices)))

    def first_batch(self, batch_size: int, rows: Sequence[int] | None = None) -> Batch:
        """Returns the first training rows, unshuffled."""
        return _stack([self.train[row % len(self.train)] for row in rows or range(batch_size)])

    def validation_batches(
        self, max_tokens: int, batch_size: int, rows: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        """Yields rows spread evenly over the held-out text, the same ones at any batch size."""
        available = len(self.validation)
        count = min(available, max(max_tokens // self.validation.context, 1))
        blank = Batch(*map(np.zeros_like, self.validation[0]))
        for first in range(0, count, batch_size):
            chosen = (first + row for row in rows or range(batch_size))
            yield _stack(
                [self.validation[i * available // count] if i < count else blank for i in chosen]
            )


def load_corpus(
    data: Locations | None, config: Config, tokenizer: Tokenizer | None = None, min_tokens: int = 0
) -> Corpus:
    """Tokenises `data`, or opens its tokens. Plain texts without weights are concatenated.

    Args:
        min_tokens: The fewest training tokens to accept, for a calibration.
    """
    locations = [None] if data is None else as_locations(data)
    if len(weights := config.data.weights) not in (0, len(locations)):
        raise KvlabError(
            f"There are {len(weights)} data weights for {len(locations)} --data. Give one for each."
        )
    if not min_tokens and (task := recall.task_named(data)):
        return _recall_corpus(task, config, tokenizer)
    if len(locations) == 1:
        return _single_corpus(locations[0], config, tokenizer, min_tokens)
    not_plain = [_is_not_plain_text(x, config) for x in locations]  # also checks that all exist
    if not (weights or any(not_plain)):
        return _single_corpus(data, config, tokenizer, min_tokens)
    tokenizer = tokenizer or load_tokenizer(config.data.tokenizer)
    parts = [_single_corpus(x, config, tokenizer, min_tokens) for x in locations]
    shares = weights or [len(x.train) for x in parts]
    return Corpus(
        ", ".join(x.name for x in parts),
        tokenizer,
        WeightedRows.of([x.train for x in parts], shares),
        WeightedRows.of([x.validation for x in parts], shares),
        max(x.largest_id for x in parts),
        digest([[x.fingerprint for x in parts], weights], 64),
        any(x.is_remote for x in parts),
        min(x.tokenization_version for x in parts),
    )


def _is_not_plain_text(location: str | Path | None, config: Config) -> bool:
    return is_prepared(location) or holds_dialogues(find_source(location, config.data))


def _single_corpus(
    data: Locations | None, config: Config, tokenizer: Tokenizer | None, min_tokens: int
) -> Corpus:
    if isinstance(data, str | Path) and is_prepared(data):
        tokenizer = tokenizer or load_tokenizer(config.data.tokenizer)
        name, files = str(data), open_prepared(data, tokenizer)
    else:
        source = find_source(data, config.data)
        tokenizer = tokenizer or load_tokenizer(config.data.tokenizer)
        name, files = source.name, cached_tokens(source, tokenizer, config.data)
    train, held_out, context = files.train, files.validation, config.context
    if len(train.tokens) < min_tokens:
        raise KvlabError(
            f"{name} has {len(train.tokens):,} tokens once {config.data.val_share:.0%} are "
            f"held out, and calibrating this model needs at least {min_tokens:,}. Add text."
        )
    rows: tuple[Rows, Rows]
    fingerprint = files.fingerprint
    if train.trained is not None:
        rows = ChatRows(train, context), ChatRows(held_out, context)
        if _has_chats_to_skip(name, files, config):
            fingerprint = digest([fingerprint, "without long chats"], 64)
    elif len(train.tokens) > context and len(held_out.tokens) > len(held_out.ends):
        rows = PackedRows(*train[:2], context), PackedRows(*held_out[:2], context)
    else:
        raise KvlabError(
            f"{name} has only {len(train.tokens) + len(held_out.tokens)} tokens: too few to "
            f"fill a row of {context} and hold some out. Add text, or lower `context`."
        )
    remote, version = isinstance(data, str | Path) and is_remote(data), files.tokenization_version
    return Corpus(name, tokenizer, rows[0], rows[1], files.largest_id, fingerprint, remote, version)


def _has_chats_to_skip(name: str, files: TokenFiles, config: Config) -> bool:
    """Returns whether any chat is too long for a row. Refuses that, unless the config allows it."""
    # A chat's last token is only a target, and takes no place in the row.
    by_split = [np.diff(x.ends, prepend=0) - 1 for x in (files.train, files.validation)]
    lengths, context = np.concatenate(by_split), config.context
    if not (too_long := np.sum(lengths > context)):
        return False
    cause = f"{too_long} of the {len(lengths)} chats in {name} are longer than `context`, {context}"
    can_skip = all(x.min() <= context for x in by_split)
    if not (can_skip and config.data.skip_long_chats):
        remedies = [f"raise `context` to {lengths.max()}", "shorten them"]
        remedies += ["leave them out with --set data.skip_long_chats=true"] * can_skip
        raise KvlabError(f"{cause} tokens, and a cut one would lose its end. {advice(*remedies)}")
    logging.getLogger("kvlab").warning("%s tokens, and are left out, as asked.", cause)
    return True


def _recall_corpus(task: str, config: Config, tokenizer: Tokenizer | None) -> Corpus:
    vocab = config.vocab_size
    if tokenizer is None:  # a new model's vocabulary grows to hold its tokenizer's
        tokenizer = load_tokenizer(config.data.tokenizer)
        vocab = max(vocab, tokenizer.vocab_size)
    check_count("context", config.context, least=recall.SHORTEST)
    # One example of full length is drawn now, which raises if the vocabulary is too small.
    recall.TASKS[task](recall.random_for("train"), config.context, vocab)
    train, held_out = (RecallRows(task, x, vocab, config.context) for x in ("train", "validation"))
    fingerprint = digest([x.tolist() for x in train[0]], 16)
    return Corpus(f"generated:{task}", tokenizer, train, held_out, vocab - 1, fingerprint)


def _stack(rows: Sequence[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))
