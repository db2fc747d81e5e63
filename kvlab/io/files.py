"""Reads and writes kvlab's files, on a disk or in a bucket. Whole files are written atomically."""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from kvlab.errors import KvlabError, check_version, shown
from kvlab.io.records import parse_json
from kvlab.io.text_files import read_text

# pathlib turns gs://bucket into gs:/bucket, which must not become a local folder.
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://?(.*)", re.IGNORECASE | re.DOTALL)


def as_path(path: str | Path) -> Path:
    """Returns a path object for a local path or for gs://BUCKET/FOLDER, and refuses other URLs."""
    if not (url := _URL.fullmatch(str(path))):
        return local_path(path, "A file or folder")
    if url[1] != "gs" or not url[2].strip("/"):
        raise KvlabError(f"Cannot use the URL {path}. Give a local path, or gs://BUCKET/FOLDER.")
    from etils import epath

    # gcsfs caches listings for ever, so one host would never see the files that another writes.
    listings = bucket_client().dircache
    listings.use_listings_cache = False
    listings.clear()
    return cast(Path, epath.Path(f"gs://{url[2]}"))


def local_path(path: str | Path, what: str) -> Path:
    """Returns a local path, and refuses a URL. `what` names the flag or file in the message."""
    if not isinstance(path, str | os.PathLike):
        raise KvlabError(f"{what} must be given as a path, not {shown(path)}.")
    if is_remote(path):
        raise KvlabError(
            f"{what} must be on a local disk, and {path} is a URL. Give a local path, and copy "
            "the files with a tool such as `gcloud storage cp`."
        )
    return Path(path).expanduser()


def is_remote(path: str | Path) -> bool:
    """Returns whether a path is a URL."""
    return bool(_URL.fullmatch(str(path)))


def local_copy(path: Path) -> Path:
    """Returns a local file as it is, and downloads a bucket's to a temporary folder."""
    if not is_remote(path):
        return path
    copy = Path(_downloads().name, digest(str(path), 32), path.name)
    with reading(path):
        content = path.read_bytes()
    write_bytes(copy, content)
    return copy


@functools.cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="kvlab-")
    atexit.register(folder.cleanup)
    return folder


def cache_folder() -> Path:
    """Returns the folder that caches tokenised text and compiled programs."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kvlab")
    return local_path(os.environ.get("KVLAB_CACHE") or usual, "KVLAB_CACHE")


def read_log(path: Path) -> list[Any]:
    """Reads an append-only JSONL file, and skips rows that a crash left incomplete."""
    with reading(path):
        *lines, _unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    rows = []
    for number, line in enumerate(lines, start=1):
        # After a power cut, data that the file system had not yet written reads as NULs.
        _, nul, rest = line.rpartition(b"\0")
        try:
            row = json.loads(rest)
        except ValueError:
            row = None
        if isinstance(row, dict):
            rows.append(row)
        elif line.strip() and not nul:
            raise KvlabError(f"{path}, line {number}, is damaged. Delete that line to go on.")
        if nul:
            message = "%s, line %d: skipped NUL bytes, in place of rows that a crash left unsaved."
            logging.getLogger("kvlab").warning(message, path, number)
    return rows


def write_log(path: Path, rows: Iterable[Any]) -> None:
    """Replaces a JSONL file with these rows."""
    write_bytes(path, _log_lines(rows))


def append_log(path: Path, *rows: Any) -> None:
    """Appends rows to a JSONL file. A bucket allows one write a second, so pass a whole batch."""
    with writing(path):
        if is_remote(path):
            _append_in_bucket(path, _log_lines(rows))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(_log_lines(rows))


def _append_in_bucket(path: Path, content: bytes) -> None:
    """Uploads only the new bytes, and has the bucket concatenate them to the object atomically.

    gcsfs turns a file opened for appending into an overwrite.
    """
    if not path.exists():
        path.write_bytes(content)
        return
    (tail := path.with_name(f".{path.name}.tail")).write_bytes(content)
    bucket_client().merge(str(path), [str(path), str(tail)])
    tail.unlink()


def bucket_client() -> Any:
    """Returns the gcsfs file system that etils uses for gs:// paths."""
    from etils import epath

    return epath.backend.fsspec_backend.fs("gs://")


def _log_lines(rows: Iterable[Any]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def digest(content: Any, length: int = 8) -> str:
    """Returns the first `length` hex digits of the SHA-256 hash of JSON-compatible content."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:length]


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold one JSON object."""
    with reading(path):
        content = parse_json(read_text(path), path)
    if not isinstance(content, dict):
        raise KvlabError(f"{path} should hold one JSON object. Restore it from a copy.")
    return content


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Reads a JSON object, and refuses it if its format version is above `newest`."""
    content = read_json(path)
    check_version(content.pop("format_version", None), newest, str(path))
    return content


def write_versioned(path: Path, content: dict[str, Any], version: int) -> None:
    """Writes a JSON object with its format version."""
    write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # a file's name may not be UTF-8


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces a file atomically, and creates its folder if needed."""
    with writing(path):
        if is_remote(path):  # a bucket replaces an object in one step
            path.write_bytes(content)
            return
        partial = path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave NULs under the final name
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def reading(path: Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context that turns a failure to read `path` into a KvlabError."""
    return _accessing(path, "read", "Check its permissions.")


def writing(path: Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context that turns a failure to write `path` into a KvlabError."""
    return _accessing(path, "write", "Check its permissions and free space.")


@contextlib.contextmanager
def _accessing(path: Path, verb: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except KvlabError:
        raise
    except Exception as error:  # the errors of a bucket's client share no base class
        if is_remote(path):
            remedy = "Check the bucket's name, your credentials and the connection."
        elif not isinstance(error, OSError):
            raise
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error!s:.200}"
        raise KvlabError(f"Cannot {verb} {path}: {cause}. {remedy}") from error


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but a forbidden folder or an unreachable bucket is a KvlabError."""
    with reading(path):
        return path.is_file()


def size_of(path: Path) -> int:
    """Returns a file's size in bytes."""
    with reading(path):
        return bucket_client().size(str(path)) if is_remote(path) else path.stat().st_size


def entries(folder: Path) -> list[Path]:
    """Lists a folder. A missing one is empty, and unlike `glob`, a forbidden one is an error."""
    with reading(folder):
        try:
            # A bucket may list a folder's placeholder object as the folder itself.
            return sorted(x for x in folder.iterdir() if x != folder)
        except (FileNotFoundError, NotADirectoryError):
            return []


def is_vacant(path: Path, ignoring: Collection[str] = ()) -> bool:
    """Returns whether a path is unused, or is a folder with only hidden or ignored entries."""
    names = (entry.name for entry in entries(path))
    return not is_file(path) and all(x.startswith(".") or x in ignoring for x in names)


def check_writable(folder: Path) -> None:
    """Tests that a folder can be written, so that a job fails before its work. Leaves no files."""
    with writing(folder):
        if is_remote(folder):
            (probe := folder / f".probe-{uuid.uuid4().hex}").write_bytes(b"")
            probe.unlink()
        else:
            nearest = next(x for x in (folder, *folder.absolute().parents) if x.exists())
            tempfile.TemporaryFile(dir=nearest).close()


def check_vacant(path: Path, ignoring: Collection[str] = ()) -> None:
    """Refuses an output path that already holds files."""
    if not is_vacant(path, ignoring):
        raise KvlabError(f"{path} exists and is not empty. Choose another folder, or delete it.")
