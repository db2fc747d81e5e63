"""A corpus, tokenised once into files that are memory-mapped from then on.

Each split is `NAME.tokens`, its documents end to end, and `NAME.ends`, the int64 offset at which
each ends. Both are little-endian. `corpus.json` is written last, and marks the folder as whole.
"""

import hashlib
import itertools
import json
import logging
import mmap
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from kvlab.configs.training import DataConfig
from kvlab.data.sources import Document, Source
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.files import cache_folder, read_versioned, write_versioned

FORMAT_VERSION = 1
_SPLITS = ("train", "validation")
_FILES = [f"{split}.{kind}" for split in _SPLITS for kind in ("tokens", "ends")]
_LARGE_BYTES = 50 << 20
_AT_ONCE = 1 << 18  # characters that are tokenised together


class Split(NamedTuple):
    tokens: np.ndarray
    ends: np.ndarray


class TokenFiles(NamedTuple):
    train: Split
    validation: Split
    largest_id: int
    fingerprint: str  # of the tokens, so that the text may move


def open_token_files(
    source: Source, tokenizer: Tokenizer, config: DataConfig, data_hash: str | None = None
) -> TokenFiles:
    """Tokenises first if it must. Of several processes, one does that while the others wait."""
    folder = cache_folder() / "tokens" / _key(source, tokenizer, config)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                _tokenise(source, tokenizer, config.val_share, folder)
    except OSError as error:
        raise KvlabError(
            f"Cannot write tokens to {folder}: {error.strerror}. Set KVLAB_CACHE to another folder."
        ) from error
    stored = read_versioned(folder / "corpus.json", FORMAT_VERSION)

    def mapped(name: str, dtype: str) -> np.ndarray:
        return np.memmap(folder / name, dtype, "r") if stored["bytes"][name] else np.empty(0, dtype)

    train, validation = (
        Split(mapped(f"{split}.tokens", stored["dtype"]), mapped(f"{split}.ends", "<i8"))
        for split in _SPLITS
    )
    return TokenFiles(train, validation, stored["largest_id"], stored["fingerprint"])


def release(*arrays: np.ndarray) -> None:
    """Unmaps the pages read so far. Linux maps megabytes around each, and counts them as ours."""
    for array in arrays:
        if isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            array.base.madvise(mmap.MADV_DONTNEED)


def _key(source: Source, tokenizer: Tokenizer, config: DataConfig) -> str:
    settings = [
        FORMAT_VERSION,
        tokenizer.to_dict(),
        config.text_field,
        config.split,
        config.val_share,
    ]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for path in source.files:
        status = path.stat()
        digest.update(repr((path.resolve(), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:24]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = read_versioned(folder / "corpus.json", FORMAT_VERSION)["bytes"]
        return all((folder / name).stat().st_size == sizes[name] for name in _FILES)
    except (KvlabError, OSError, KeyError):
        return False


def _tokenise(source: Source, tokenizer: Tokenizer, share: float, folder: Path) -> None:
    """Holds out whole documents, evenly spread. Of too few, it holds out each one's end."""
    if sum(path.stat().st_size for path in source.files) > _LARGE_BYTES:
        logging.getLogger("kvlab").warning("Tokenising %s into %s, once.", source.name, folder)
    period, largest = round(1 / share), 0
    few = sum(1 for _ in itertools.islice(source.documents(), period)) < period
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    train, validation = (_SplitWriter(folder / split, dtype) for split in _SPLITS)
    try:
        pieces = _encode(source.documents(), tokenizer)
        for number, document in itertools.groupby(pieces, key=lambda piece: piece[0]):
            split = validation if number % period == period // 2 and not few else train
            start = split.length
            for _, tokens in document:
                split.add(tokens)
                largest = max(largest, int(tokens.max(initial=0)))
            if tokenizer.eos_id is not None:
                split.add(np.array([tokenizer.eos_id]))
            if few:
                train.move_tail(int(share * (train.length - start)), validation)
                validation.end_document()
            split.end_document()
    finally:
        train.close()
        validation.close()
    digests = []
    for name in _FILES:
        with (folder / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    description = {
        "source": source.name,
        "dtype": dtype,
        "largest_id": max(largest, tokenizer.eos_id or 0),
        "bytes": {name: (folder / name).stat().st_size for name in _FILES},
        "fingerprint": hashlib.sha256(b"".join(digests)).hexdigest(),
    }
    write_versioned(folder / "corpus.json", description, FORMAT_VERSION)


def _encode(
    documents: Iterable[Document], tokenizer: Tokenizer
) -> Iterator[tuple[int, np.ndarray]]:
    """Each piece's tokens with its document's number. Short documents go in batches."""
    waiting: dict[int, str] = {}
    size = 0

    def flush() -> Iterator[tuple[int, np.ndarray]]:
        yield from zip(waiting, tokenizer.encode_many(list(waiting.values())), strict=True)
        waiting.clear()

    for number, pieces in enumerate(map(iter, documents)):
        waiting[number] = next(pieces)
        if (size := size + len(waiting[number])) > _AT_ONCE:
            yield from flush()
            size = 0
        for piece in pieces:
            yield from flush()
            yield number, tokenizer.encode(piece, add_special_tokens=False)
    yield from flush()


class _SplitWriter:
    def __init__(self, stem: Path, dtype: str) -> None:
        self._tokens, self._ends = (stem.with_suffix(x).open("w+b") for x in (".tokens", ".ends"))
        self._dtype, self.length = np.dtype(dtype), 0

    def add(self, tokens: np.ndarray) -> None:
        self._tokens.write(tokens.astype(self._dtype).data)
        self.length += len(tokens)

    def end_document(self) -> None:
        self._ends.write(self.length.to_bytes(8, "little"))

    def move_tail(self, count: int, other: "_SplitWriter") -> None:
        self.length, other.length = self.length - count, other.length + count
        self._tokens.seek(self.length * self._dtype.itemsize)
        shutil.copyfileobj(self._tokens, other._tokens)
        self._tokens.seek(self.length * self._dtype.itemsize)
        self._tokens.truncate()

    def close(self) -> None:
        with self._tokens, self._ends:
            pass
