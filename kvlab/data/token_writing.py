"""Tokenises text or chats into the files of a training and a validation split."""

import collections
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.data.dialogues import holds_dialogues, read_examples
from kvlab.data.encoding import TOKENIZATION_VERSION, encode_document
from kvlab.data.sources import Document, Source
from kvlab.data.token_files import SPLITS, fingerprint
from kvlab.data.tokenizers import Tokenizer, ends_with
from kvlab.errors import KvlabError
from kvlab.report.progress import progress_bar

_BATCH_CHARACTERS = 1 << 18  # characters that are tokenised together
_MOST_THREADS = 16  # each holds a batch, at over 100 bytes a character


def write_token_files(
    source: Source, tokenizer: Tokenizer, share: float, folder: Path, progress: bool
) -> dict[str, Any]:
    """Writes both splits, with `share` of the data held out. Returns their description."""
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    writers = train, validation = [_SplitWriter(folder / split, dtype) for split in SPLITS]
    with closing(train), closing(validation), progress_bar("Tokenising", None, progress) as show:

        def report() -> None:
            show(train.length + validation.length)

        if holds_dialogues(source):
            _write_chats(source, tokenizer, share, writers, report)
        else:
            _write_text(source, tokenizer, share, writers, report)
    return {
        "source": source.name,
        "dtype": dtype,
        "largest_id": max(train.largest, validation.largest, tokenizer.eos_id or 0),
        "bytes": file_sizes(folder),
        "fingerprint": fingerprint(folder),
        "tokenization_version": TOKENIZATION_VERSION,
    }


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


def _write_text(
    source: Source,
    tokenizer: Tokenizer,
    share: float,
    writers: list["_SplitWriter"],
    report: Callable[[], None],
) -> None:
    """Evenly spaced documents are held out whole. If there are too few, the end of each is."""
    (train, validation), period, eos = writers, round(1 / share), tokenizer.eos_id
    few = sum(1 for _ in itertools.islice(source.documents(), period)) < period
    pieces = _encode(source.documents(), tokenizer)
    for number, document in itertools.groupby(pieces, key=lambda piece: piece[0]):
        split = validation if number % period == period // 2 and not few else train
        start = split.length
        for _, tokens in document:
            split.add(tokens)
            report()
        if eos is not None and not ends_with(tokenizer, tokens, eos):
            split.add(np.array([eos]))
        if few:
            train.move_tail(int(share * (train.length - start)), validation)
            validation.end_document()
        split.end_document()


def _write_chats(
    source: Source,
    tokenizer: Tokenizer,
    share: float,
    writers: list["_SplitWriter"],
    report: Callable[[], None],
) -> None:
    """Evenly spaced chats are held out, and always at least one."""
    examples = read_examples(source, tokenizer)
    first = list(itertools.islice(examples, round(1 / share)))
    if (period := len(first)) < 2:
        raise KvlabError(f"{source.name} has one chat, and one is held out to validate. Add more.")
    paths = [x.stem.with_suffix(".trained") for x in writers]
    with paths[0].open("wb") as train, paths[1].open("wb") as validation:
        for number, sequences in enumerate(itertools.chain(first, examples)):
            held_out = number % period == period // 2
            for tokens, trained in sequences:
                writers[held_out].add(tokens)
                writers[held_out].end_document()
                (validation if held_out else train).write(trained.data)
            report()


def _encode(
    documents: Iterable[Document], tokenizer: Tokenizer
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each piece's document number and tokens, in order.

    Short documents are tokenised in batches by other threads, while this one reads and writes.
    """
    waiting: dict[int, str] = {}
    running: collections.deque[tuple[list[int], Future]] = collections.deque()
    size, threads = 0, min(os.cpu_count() or 1, _MOST_THREADS)

    def flush(left_running: int) -> Iterator[tuple[int, np.ndarray]]:
        running.append((list(waiting), pool.submit(tokenizer.encode_many, [*waiting.values()])))
        waiting.clear()
        while len(running) > left_running:
            numbers, batch = running.popleft()
            yield from zip(numbers, batch.result(), strict=True)

    with ThreadPoolExecutor(threads) as pool:
        for number, pieces in enumerate(map(iter, documents)):
            text, more = next(pieces), next(pieces, "")
            if more or len(text) > _BATCH_CHARACTERS:
                yield from flush(0)
                parts = encode_document(tokenizer, itertools.chain([text, more], pieces))
                yield from ((number, part) for part in parts)
                continue
            waiting[number] = text
            if (size := size + len(text)) > _BATCH_CHARACTERS:
                yield from flush(threads)
                size = 0
        yield from flush(0)


class _SplitWriter:
    """Appends documents to one split's `.tokens` and `.ends` files."""

    def __init__(self, stem: Path, dtype: str) -> None:
        self._tokens, self._ends = (stem.with_suffix(x).open("w+b") for x in (".tokens", ".ends"))
        self.stem, self._dtype, self.length, self.largest = stem, np.dtype(dtype), 0, 0

    def add(self, tokens: np.ndarray) -> None:
        self._tokens.write(tokens.astype(self._dtype).data)
        self.length += len(tokens)
        self.largest = max(self.largest, int(tokens.max(initial=0)))

    def end_document(self) -> None:
        self._ends.write(self.length.to_bytes(8, "little"))

    def move_tail(self, count: int, other: "_SplitWriter") -> None:
        """Moves the last `count` tokens to the end of another split."""
        self.length, other.length = self.length - count, other.length + count
        self._tokens.seek(self.length * self._dtype.itemsize)
        shutil.copyfileobj(self._tokens, other._tokens)
        self._tokens.seek(self.length * self._dtype.itemsize)
        self._tokens.truncate()

    def close(self) -> None:
        with self._tokens, self._ends:
            pass
