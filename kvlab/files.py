"""The one reader of users' text files, and writes that never leave half a file."""

import codecs
import contextlib
import gzip
import json
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvlab.errors import KvlabError, check_version

# UTF-32 comes first because its mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 or -32 with a byte-order mark, gzipped or not. Lines end in \\n."""
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise KvlabError(f"Cannot read {path}: {cause}. Check the path and the file.") from error
    marked = (name for name, marks in _MARKED_ENCODINGS.items() if raw.startswith(marks))
    encoding = next(marked, "utf-8")
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise KvlabError(
            f"{path}, line {line}: not {encoding.upper()} text. Save it as UTF-8, or leave it out."
        ) from error
    if "\0" in text:
        raise KvlabError(f"{path} holds NUL bytes. Save it as UTF-8 text, or leave it out.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def holds_records(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def read_field(path: Path, field: str, remedy: str) -> list[str]:
    """One text field of each record in a JSONL file or a JSON array."""
    texts = []
    for place, record in _records(path):
        if not isinstance(record, dict):
            raise KvlabError(f'{path}, {place}: expected an object such as {{"{field}": "..."}}.')
        spellings = [key for key in record if key.strip().lower() == field.lower()]
        key = spellings[0] if len(spellings) == 1 else field
        if key not in record:
            raise KvlabError(f"{path}, {place}: no field {field!r} among {list(record)}. {remedy}")
        if not isinstance(text := record[key], str) or not is_unicode(text):
            raise KvlabError(f"{path}, {place}: {key!r} must be text, but is {text!r:.60}.")
        texts.append(text)
    return texts


def is_unicode(text: str) -> bool:
    """False for lone surrogates, which JSON escapes and command lines can carry."""
    return not any("\ud800" <= character <= "\udfff" for character in set(text))


def _records(path: Path) -> list[tuple[str, Any]]:
    text = read_text(path)
    if text.lstrip().startswith("["):
        return [(f"item {n}", x) for n, x in enumerate(_parse_json(text, path), start=1)]
    lines = enumerate(text.split("\n"), start=1)
    return [(f"line {n}", _parse_json(line, path, n)) for n, line in lines if line.strip()]


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise KvlabError(f"{path}, line {line}: not JSON ({error.msg}). Correct it.") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := _parse_json(read_text(path), path), dict):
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
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise KvlabError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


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
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path, prefix=".partial-") as partial:
            yield Path(partial)
            for file in Path(partial).iterdir():
                file.rename(path / file.name)
    except OSError as error:
        raise KvlabError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
