"""Keeps the tokens of each corpus between runs, in a folder that is private and bounded in size.

An entry is a folder of token files named `PLACE-CONTENT`: a hash of the text files' paths and the
settings, and a hash of the files' bytes. Its `corpus.json` is written last, and marks it complete.
"""

import contextlib
import math
import os
import re
import shutil
import sys
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from kvlab.configs.sections import DataConfig
from kvlab.data import token_files
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.data.sources import Source
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.io.files import cache_folder, digest, read_versioned, write_versioned

FORMAT_VERSION = 3
_DESCRIPTION = "corpus.json"
_IN_USE = "train.tokens"  # readers hold a shared lock on this file
# The names of this and earlier releases' entries. Nothing else in the folder is ever deleted.
_ENTRY = re.compile(r"([0-9a-f]{16}-)?[0-9a-f]{24}(-format-1)?")
_DEFAULT_GIGABYTES = 20
_PROGRESS_BYTES = 50 << 20  # less text than this is tokenised without a progress bar


def cached_tokens(
    source: Source, tokenizer: Tokenizer, config: DataConfig
) -> token_files.TokenFiles:
    """Returns a corpus's memory-mapped tokens, and tokenises it first if they are not cached.

    Of several processes, one tokenises while the others wait.
    """
    cache, max_bytes = cache_folder() / "tokens", _max_bytes()
    entry = cache / _entry_name(source, tokenizer, config)
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        if cache.stat().st_mode & 0o077:  # as earlier releases left it
            _make_private(cache)
        was_intact = _is_intact(entry)  # outside the lock, so that hosts check at the same time
        with _lock(entry):
            if not ((was_intact and (entry / _DESCRIPTION).exists()) or _is_intact(entry)):
                _evict(entry, max_bytes)
                _tokenise(source, tokenizer, config, entry)
            files = token_files.memory_map(entry, _description(entry))
            entry.touch()
            _mark_in_use(entry, files.train.tokens)
        _evict(entry, max_bytes)
    except OSError as error:
        raise KvlabError(
            f"Cannot write tokens to {entry}: {error.strerror}. Set KVLAB_CACHE to another folder."
        ) from error
    return files


def _max_bytes() -> float:
    given = os.environ.get("KVLAB_TOKEN_CACHE_GB") or _DEFAULT_GIGABYTES
    with contextlib.suppress(ValueError):
        if (gigabytes := float(given)) >= 0:
            return gigabytes * 1e9
    raise KvlabError(f"KVLAB_TOKEN_CACHE_GB must be a number of gigabytes, not {given!r:.40}.")


def _entry_name(source: Source, tokenizer: Tokenizer, config: DataConfig) -> str:
    paths = [str(path.absolute()) for path in source.files]
    settings = [config.text_field, config.split, config.val_share, source.variant]
    content = token_files.hash_files(filter(Path.is_file, source.files))
    place = digest([paths, tokenizer.identity(), tokenizer.added_ids, settings], 16)
    return f"{place}-{digest([content, FORMAT_VERSION, TOKENIZATION_VERSION], 24)}"


def _description(entry: Path) -> dict[str, Any]:
    return read_versioned(entry / _DESCRIPTION, FORMAT_VERSION)


def _is_intact(entry: Path) -> bool:
    try:
        return _description(entry)["fingerprint"] == token_files.fingerprint(entry)
    except (KvlabError, KeyError):
        return False


def _tokenise(source: Source, tokenizer: Tokenizer, config: DataConfig, entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(0o700)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(shutil.rmtree, entry, ignore_errors=True)
        progress = sum(path.stat().st_size for path in source.files) > _PROGRESS_BYTES
        description = token_files.write_token_files(
            source, tokenizer, config.val_share, entry, progress
        )
        if _entry_name(source, tokenizer, config) != entry.name:
            raise KvlabError(f"{source.name} changed while it was read. Run the command again.")
        description["first_file"] = str(source.files[0].absolute())
        write_versioned(entry / _DESCRIPTION, description, FORMAT_VERSION)
        _make_private(entry)
        on_failure.pop_all()


def _make_private(folder: Path) -> None:
    """Makes a folder and its contents accessible to their owner only. Links are not followed."""
    for path in (folder, *(x for x in folder.rglob("*") if not x.is_symlink())):
        with contextlib.suppress(FileNotFoundError):  # another process has evicted it
            path.chmod(path.stat().st_mode & 0o700)


def _lock(entry: Path, timeout: float = -1) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{entry}.lock", timeout, mode=0o600)


def _mark_in_use(entry: Path, tokens: Any) -> None:
    """Prevents eviction while `tokens` is alive. On a network disk that would crash the run."""
    file = (entry / _IN_USE).open("rb")
    weakref.finalize(tokens, file.close)
    _flock(file, exclusive=False)


def _flock(file: BinaryIO, exclusive: bool) -> None:
    """Takes a shared or exclusive lock. Windows needs none, since it deletes no mapped file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


def _evict(wanted: Path, max_bytes: float) -> None:
    """Deletes obsolete entries, and the least recently used until the rest fit `max_bytes`."""
    names = {path.name.removesuffix(".lock") for path in wanted.parent.iterdir()} - {wanted.name}
    entries = map(wanted.with_name, filter(_ENTRY.fullmatch, names))
    total = _usage(wanted)[1]
    for (_, size), entry in sorted(((_usage(x), x) for x in entries), reverse=True):
        if (total + size > max_bytes or _is_obsolete(entry, wanted)) and _delete(entry):
            continue
        total += size


def _usage(entry: Path) -> tuple[float, int]:
    """Returns when an entry was last used, and its size in bytes."""
    try:
        return entry.stat().st_mtime, sum(path.stat().st_size for path in entry.iterdir())
    except OSError:  # only its lock file is there
        return -math.inf, 0


def _is_obsolete(entry: Path, wanted: Path) -> bool:
    """Returns whether an entry is unfinished, or its text has been changed or deleted."""
    if not (entry / _DESCRIPTION).exists():
        return True
    if entry.name.split("-")[0] == wanted.name.split("-")[0]:
        return True
    with contextlib.suppress(KvlabError, KeyError, OSError):  # another release wrote it
        return not Path(_description(entry)["first_file"]).exists()
    return False


def _delete(entry: Path) -> bool:
    """Deletes an entry, unless a process is writing or reading it."""
    try:
        with _lock(entry, timeout=0) as lock:
            with contextlib.suppress(FileNotFoundError), (entry / _IN_USE).open("r+b") as file:
                _flock(file, exclusive=True)
            shutil.rmtree(entry, ignore_errors=True)
            Path(lock.lock_file).unlink()
    except OSError:  # which includes a lock that is held
        return False
    return True
