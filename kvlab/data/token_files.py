"""Writes and opens the files of a tokenised corpus, and checks them against their checksums.

Each split is `NAME.tokens`, its documents end to end, and `NAME.ends`, the int64 offset at which
each ends. Chats also have `NAME.trained`, a byte for each token, which is 1 where the loss is
taken. A file may have a `.crc32` beside it, with a checksum for each block. All are little-endian.
"""

import functools
import hashlib
import itertools
import mmap
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvlab.data.dialogues import holds_dialogues, read_examples
from kvlab.data.encoding import TOKENIZATION_VERSION, encode_documents
from kvlab.data.sources import Source
from kvlab.data.tokenizers import Tokenizer, ends_with
from kvlab.errors import KvlabError
from kvlab.io.files import bucket_client, is_remote, reading
from kvlab.report.progress import progress_bar

SPLITS = ("train", "validation")
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class RemoteArray:
    """A flat file of numbers in a bucket, of which each contiguous slice is one download."""

    path: Path
    dtype: np.dtype
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop = (x * self.dtype.itemsize for x in part.indices(self.length)[:2])
        with reading(self.path):
            content = bucket_client().cat_file(str(self.path), start, stop) if start < stop else b""
        return np.frombuffer(content, self.dtype)


@dataclass(frozen=True)
class CheckedArray:
    """An array that verifies the checksum of each block that a contiguous slice touches."""

    array: np.ndarray | RemoteArray
    checksums: np.ndarray
    path: Path

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, part: slice) -> np.ndarray:
        (start, stop, _), size = part.indices(len(self)), _BLOCK_BYTES // self.array.dtype.itemsize
        first, end = start // size, -(-stop // size)
        read = self.array[first * size : end * size]
        found = [zlib.crc32(read[n : n + size].data) for n in range(0, len(read), size)]
        if found != self.checksums[first:end].tolist():
            raise damaged(self.path)
        return read[start - first * size : stop - first * size]


StoredArray = np.ndarray | RemoteArray | CheckedArray


class Split(NamedTuple):
    """The concatenated tokens of one split, and the offset at which each document ends."""

    tokens: StoredArray
    ends: np.ndarray
    trained: StoredArray | None = None  # the loss mask of chats; None: all tokens count


class TokenFiles(NamedTuple):
    """A tokenised corpus's memory-mapped training and validation splits."""

    train: Split
    validation: Split
    largest_id: int
    fingerprint: str  # a hash of the tokens, so that moving the text files does not change it
    tokenization_version: int


def memory_map(folder: Path, stored: dict[str, Any], check_blocks: bool = False) -> TokenFiles:
    """Opens the files that `stored` describes. From a bucket, it downloads no tokens yet."""

    def mapped(name: str, dtype: str) -> np.ndarray | RemoteArray:
        if not (size := stored["bytes"][name]):
            return np.empty(0, dtype)
        if is_remote(folder):
            return RemoteArray(folder / name, np.dtype(dtype), size // np.dtype(dtype).itemsize)
        with reading(folder / name):
            return np.memmap(folder / name, dtype, "r")

    def opened(name: str, dtype: str) -> StoredArray:
        if not check_blocks:
            return mapped(name, dtype)
        return CheckedArray(mapped(name, dtype), mapped(f"{name}.crc32", "<u4")[:], folder / name)

    def split(name: str) -> Split:
        marks = f"{name}.trained"
        trained = opened(marks, "?") if marks in stored["bytes"] else None
        tokens, ends = opened(f"{name}.tokens", stored["dtype"]), opened(f"{name}.ends", "<i8")
        return Split(tokens, ends[:], trained)

    (train, validation), version = map(split, SPLITS), stored.get("tokenization_version", 0)
    return TokenFiles(train, validation, stored["largest_id"], stored["fingerprint"], version)


def fingerprint(folder: Path) -> str:
    """Returns a hash of all the tokens, offsets and loss masks in a local folder."""
    names = [f"{split}.{kind}" for split in SPLITS for kind in ("tokens", "ends")]
    names += [x for split in SPLITS if (folder / (x := f"{split}.trained")).exists()]
    return hash_files(folder / name for name in names)


def hash_files(paths: Iterable[Path]) -> str:
    """Returns one SHA-256 hash of the contents of several files, in order."""
    whole = hashlib.sha256()
    for path in paths:
        with reading(path), path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def write_block_checksums(path: Path) -> None:
    """Writes the `.crc32` file that `CheckedArray` reads."""
    with path.open("rb") as file:
        blocks = iter(functools.partial(file.read, _BLOCK_BYTES), b"")
        checksums = np.fromiter(map(zlib.crc32, blocks), "<u4")
    path.with_name(f"{path.name}.crc32").write_bytes(checksums.data)


def damaged(path: Path) -> KvlabError:
    return KvlabError(
        f"{path} is damaged: it does not match its checksum. Copy it again, or run kvlab tokenize "
        "again."
    )


def release(*arrays: Any) -> None:
    """Unmaps the pages read so far, since Linux counts megabytes around each as resident memory."""
    for array in arrays:
        base = array.array if isinstance(array, CheckedArray) else array
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            base.madvise(mmap.MADV_DONTNEED)


def write_token_files(
    source: Source, tokenizer: Tokenizer, share: float, folder: Path, progress: bool
) -> dict[str, Any]:
    """Writes both splits, with `share` of the data held out. Returns their description."""
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    write = _write_chats if holds_dialogues(source) else _write_text
    with ExitStack() as stack, progress_bar("Tokenising", None, progress) as show:
        train, validation = (_SplitWriter(folder / split, dtype, stack) for split in SPLITS)
        for _ in write(source, tokenizer, share, train, validation):
            show(train.length + validation.length)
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


class _SplitWriter:
    """Appends documents to one split's files, which `stack` closes."""

    def __init__(self, stem: Path, dtype: str, stack: ExitStack) -> None:
        self.open = lambda suffix: stack.enter_context(stem.with_suffix(suffix).open("w+b"))
        self._tokens, self._ends = self.open(".tokens"), self.open(".ends")
        self._dtype, self.length, self.largest = np.dtype(dtype), 0, 0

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


def _write_text(
    source: Source, tokenizer: Tokenizer, share: float, train: _SplitWriter, held_out: _SplitWriter
) -> Iterator[None]:
    """Writes plain text, and yields whenever there is progress to show.

    Evenly spaced documents are held out whole. If there are too few, the end of each is.
    """
    period, eos = round(1 / share), tokenizer.eos_id
    few = sum(1 for _ in itertools.islice(source.documents(), period)) < period
    pieces = encode_documents(source.documents(), tokenizer)
    for number, document in itertools.groupby(pieces, key=lambda piece: piece[0]):
        split = held_out if number % period == period // 2 and not few else train
        start = split.length
        for _, tokens in document:
            split.add(tokens)
            yield
        if eos is not None and not ends_with(tokenizer, tokens, eos):
            split.add(np.array([eos]))
        if few:
            train.move_tail(int(share * (train.length - start)), held_out)
            held_out.end_document()
        split.end_document()


def _write_chats(
    source: Source, tokenizer: Tokenizer, share: float, train: _SplitWriter, held_out: _SplitWriter
) -> Iterator[None]:
    """Writes chats, and yields after each. Evenly spaced ones are held out, and at least one."""
    examples = read_examples(source, tokenizer)
    first = list(itertools.islice(examples, round(1 / share)))
    if (period := len(first)) < 2:
        raise KvlabError(f"{source.name} has one chat, and one is held out to validate. Add more.")
    masks = {split: split.open(".trained") for split in (train, held_out)}
    for number, sequences in enumerate(itertools.chain(first, examples)):
        split = held_out if number % period == period // 2 else train
        for tokens, trained in sequences:
            split.add(tokens)
            split.end_document()
            masks[split].write(trained.data)
        yield
