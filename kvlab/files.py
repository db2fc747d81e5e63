"""Our own files and folders, written so that a kill never leaves half of one."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from kvlab.errors import KvlabError, check_version
from kvlab.records import parse_json
from kvlab.text_files import read_text

# pathlib turns gs://bucket into gs:/bucket, which must not become a local folder.
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://?(.*)", re.IGNORECASE | re.DOTALL)


def as_path(path: str | Path) -> Path:
    """Takes a local path or a bucket's, such as gs://bucket/run, and refuses other URLs."""
    if not (url := _URL.fullmatch(str(path))):
        return Path(path).expanduser()
    if url[1] != "gs" or not url[2].strip("/"):
        raise KvlabError(f"Cannot use the URL {path}. Give a local path, or gs://BUCKET/FOLDER.")
    from etils import epath

    return cast(Path, epath.Path(f"gs://{url[2]}"))


def local_path(path: str | Path, what: str) -> Path:
    """Refuses a URL. `what` names the flag or the file, for the message."""
    if is_remote(path):
        raise KvlabError(
            f"{what} must be on a local disk, and {path} is a URL. Give a local path, and copy "
            "the files with a tool such as `gcloud storage cp`."
        )
    return Path(path).expanduser()


def is_remote(path: str | Path) -> bool:
    return bool(_URL.fullmatch(str(path)))


def cache_folder() -> Path:
    """For what can be made again: tokenised text and compiled programs."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kvlab")
    return Path(os.environ.get("KVLAB_CACHE") or usual).expanduser()


def read_log(path: Path) -> list[Any]:
    """A JSONL file that we append to, without a last line that a kill cut off."""
    *lines, _unfinished = (read_text(path) if path.exists() else "").split("\n")
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise KvlabError(f"{path} is damaged. Move it away to go on.") from error


def write_log(path: Path, rows: Iterable[Any]) -> None:
    write_bytes(path, _log_lines(rows))


def append_log(path: Path, *rows: Any) -> None:
    """Adds rows to a JSONL file. A bucket rewrites the whole file, so pass a batch at once."""
    with writing(path):
        if is_remote(path):  # gcsfs turns an append into an overwrite
            path.write_bytes((path.read_bytes() if path.exists() else b"") + _log_lines(rows))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(_log_lines(rows))


def _log_lines(rows: Iterable[Any]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def digest(content: Any, length: int = 8) -> str:
    """A short name for JSON-like content."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:length]


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := parse_json(read_text(path), path), dict):
        raise KvlabError(f"{path} should hold one JSON object. Restore it from a copy.")
    return content


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Reads what `write_versioned` wrote."""
    content = read_json(path)
    check_version(content.pop("format_version", None), newest, str(path))
    return content


def write_versioned(path: Path, content: dict[str, Any], version: int) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path):
        if is_remote(path):  # a bucket replaces an object in one step
            path.write_bytes(content)
            return
        partial = path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KvlabError(
            f"Cannot write {path}: {error.strerror or error}. Check its permissions and free space."
        ) from error


def is_vacant(path: Path) -> bool:
    """Whether a folder can be made here, or is here with nothing but hidden files in it."""
    if not path.exists():
        return True
    return path.is_dir() and all(entry.name.startswith(".") for entry in path.iterdir())


def check_vacant(path: Path) -> None:
    if not is_vacant(path):
        raise KvlabError(f"{path} exists and is not empty. Choose another folder, or delete it.")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose files move into the vacant `path` once all are written."""
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path, prefix=".partial-") as partial:
            yield Path(partial)
            for file in Path(partial).iterdir():
                file.rename(path / file.name)


def check_same_run(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    differences = [
        f"{key} is {stored.get(key)!r} there and {wanted.get(key)!r} here"
        for key in {**stored, **wanted}
        if stored.get(key) != wanted.get(key)
    ]
    if differences:
        raise KvlabError(
            f"{folder} holds a different run: {'; '.join(differences)}. Choose another --out. "
            "To train on from its weights, also pass it as --model."
        )
