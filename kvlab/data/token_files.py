"""Opens the files of a tokenised corpus, and checks them against their checksums.

Each split is `NAME.tokens`, its documents end to end, and `NAME.ends`, the int64 offset at which
each ends. Chats also have `NAME.trained`, a byte for each token, which is 1 where the loss is
taken. A file may have a `.crc32` beside it, with a checksum for each block. All are little-endian.
"""

import functools
import hashlib
import mmap
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvlab.errors import KvlabError
from kvlab.io.files import is_remote, reading
from kvlab.io.remote_arrays import RemoteArray

SPLITS = ("train", "validation")
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class CheckedArray:
    """An array that takes slices without a step, and checks each block that it reads."""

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
    trained: StoredArray | None = None  # None: every token is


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
