"""Writes a new folder so that it appears whole or not at all, on a disk or in a bucket."""

import contextlib
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from kvlab.errors import KvlabError
from kvlab.io import files


@contextlib.contextmanager
def new_folder(path: Path, last: str | None = None) -> Iterator[Path]:
    """Yields a hidden local folder, whose files move into the vacant `path` once all are written.

    Of two runs with one `path`, at most one succeeds. The file named `last`, by which readers
    recognise the folder, arrives after the others.
    """
    is_remote = files.is_remote(path)
    home = files.cache_folder() / "uploads" / files.digest(str(path), 32) if is_remote else path
    files.check_vacant(path)
    with files.writing(home), _staging(home, path) as partial:
        files.check_vacant(path)  # another run may have ended since
        yield partial
        written = sorted(partial.iterdir(), key=lambda file: file.name == last)
        if is_remote:
            _upload_exclusively(written, path)
            return
        _move_in(written, path)


@contextlib.contextmanager
def replaced_folder(path: Path, last: str, own: re.Pattern[str]) -> Iterator[Path]:
    """Like `new_folder`, for a local folder that may hold an earlier form of the same files.

    `last` must list the others, and a name must stand for one content. Replacing `last` then
    switches from the old files to the new at once. Old ones whose names match `own` are deleted.
    """
    with files.writing(path), _staging(path, path) as partial:
        yield partial
        written = sorted(partial.iterdir(), key=lambda file: file.name == last)
        _move_in(written, path)
        for name in {x.name for x in path.iterdir()} - {x.name for x in written}:
            if own.fullmatch(name):
                (path / name).unlink()


def _move_in(written: list[Path], folder: Path) -> None:
    for file in written:
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    for file in written:
        file.replace(folder / file.name)


@contextlib.contextmanager
def _staging(home: Path, destination: Path) -> Iterator[Path]:
    """Locks `home`, deletes what killed runs left there, and yields a temporary folder in it."""
    home.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_exiting_on_sigterm())
        try:
            stack.enter_context(filelock.FileLock(lock := home / ".lock", timeout=0))
        except filelock.Timeout:
            raise _in_use(destination) from None
        stack.callback(_remove_lock_file, lock)
        for leftover in home.glob(".partial-*"):
            shutil.rmtree(leftover)
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home, prefix=".partial-")))


def _remove_lock_file(lock: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot while it is held, and does so on release
        lock.unlink()


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into SystemExit, so that clean-up runs. A program's own handler stays."""
    is_main = threading.current_thread() is threading.main_thread()
    if replaced := is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        if replaced:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _upload_exclusively(written: list[Path], folder: Path) -> None:
    """Uploads the files, unless another run is doing so.

    A bucket has no locks, so each run writes a claim, and goes on only if it then sees no other.
    """
    files.write_bytes(claim := folder / f".claim-{uuid.uuid4().hex}", b"")
    with files.writing(folder), contextlib.ExitStack() as undo:
        undo.callback(claim.unlink)
        claims = [x for x in files.entries(folder) if x.name.startswith(".claim-")]
        if rivals := [x for x in claims if x != claim]:
            raise _in_use(folder, f" If that run was killed, delete {rivals[0]}.")
        files.check_vacant(folder)
        for file in written:
            files.bucket_client().put_file(str(file), str(folder / file.name))
            undo.callback((folder / file.name).unlink)
        undo.pop_all()
        claim.unlink()


def _in_use(path: Path, note: str = "") -> KvlabError:
    return KvlabError(f"Another run is writing to {path}. Stop it, or choose another folder.{note}")
