"""The one reader of users' text files, and writes that never leave half a file."""

import codecs
import contextlib
import csv
import gzip
import hashlib
import io
import itertools
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from kvlab.errors import KvlabError, check_version, import_extra

_BLOCK_BYTES = 1 << 20
# UTF-32 comes first because its mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def as_path(path: str | Path) -> Path:
    """Also takes a bucket's path, such as gs://bucket/run."""
    if not is_remote(path):
        return Path(path).expanduser()
    from etils import epath

    return cast(Path, epath.Path(path))


def is_remote(path: str | Path) -> bool:
    return "://" in str(path)


def cache_folder() -> Path:
    """For what can be made again: tokenised text and compiled programs."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kvlab")
    return Path(os.environ.get("KVLAB_CACHE") or usual).expanduser()


def read_text(path: Path) -> str:
    return "".join(read_blocks(path))


def read_blocks(path: Path) -> Iterator[str]:
    """Reads UTF-8, or UTF-16 or -32 with a byte-order mark, gzipped or not. Lines end in \\n."""
    blocks = _raw_blocks(path)
    first = next(blocks, b"")
    marked = (name for name, marks in _MARKED_ENCODINGS.items() if first.startswith(marks))
    encoding, line = next(marked, "utf-8-sig"), 1
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for block in itertools.chain([first], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise KvlabError(
                f"{path}, line {line}: not {encoding.removesuffix('-sig').upper()} text. Save it "
                "as UTF-8, or leave it out."
            ) from error
        if "\0" in text:
            raise KvlabError(f"{path} holds NUL bytes. Save it as UTF-8 text, or leave it out.")
        line += text.count("\n")
        if text:
            yield text


def _raw_blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            if not (block := file.read(_BLOCK_BYTES)).startswith(b"\x1f\x8b"):
                yield block
                yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
                return
            file.seek(0)
            with gzip.open(file) as unzipped:
                yield from iter(lambda: unzipped.read(_BLOCK_BYTES), b"")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise KvlabError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def holds_records(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def read_field(path: Path, field: str, remedy: str) -> Iterator[str]:
    """One text field of each record in a JSONL file or a JSON array."""
    for place, record in _records(path):
        if not isinstance(record, dict):
            raise KvlabError(f'{path}, {place}: expected an object such as {{"{field}": "..."}}.')
        spellings = [key for key in record if key.strip().lower() == field.lower()]
        key = spellings[0] if len(spellings) == 1 else field
        if key not in record:
            raise KvlabError(f"{path}, {place}: no field {field!r} among {list(record)}. {remedy}")
        if not isinstance(text := record[key], str) or not is_unicode(text):
            raise KvlabError(f"{path}, {place}: {key!r} must be text, but is {text!r:.60}.")
        yield text


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of a JSONL, JSON, CSV or Parquet file, each with its place for messages."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    rows = {".parquet": _parquet_rows, ".csv": _csv_rows, ".tsv": _csv_rows}.get(kind, _records)
    for place, row in rows(path):
        if not isinstance(row, dict):
            raise KvlabError(f"{path}, {place}: expected an object with named fields.")
        yield place, row


def _csv_rows(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path).lstrip("\n")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            if not any(str(value or "").strip() for value in row.values()):
                continue
            if None in row or None in row.values():
                raise csv.Error("the row and the header differ in length")
            yield f"line {reader.line_num}", row
    except csv.Error as error:
        raise KvlabError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import_extra("pyarrow", "parquet")
    from pyarrow import parquet

    try:
        rows = parquet.read_table(path).to_pylist()
    except (OSError, ValueError) as error:
        raise KvlabError(f"Cannot read {path} as Parquet ({error}). Check the file.") from error
    yield from ((f"row {n}", row) for n, row in enumerate(rows, start=1))


def read_log(path: Path) -> list[Any]:
    """A JSONL file that we append to, without a last line that a kill cut off."""
    *lines, _unfinished = (read_text(path) if path.exists() else "").split("\n")
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise KvlabError(f"{path} is damaged. Move it away to go on.") from error


def write_log(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def digest(content: Any, length: int = 8) -> str:
    """A short name for JSON-like content."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:length]


def is_unicode(text: str) -> bool:
    """False for lone surrogates, which JSON escapes and command lines can carry."""
    return text.isascii() or not re.search("[\\ud800-\\udfff]", text)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """JSONL is read a line at a time, but an array all at once."""
    lines = ((n, line) for n, line in enumerate(_lines(path), start=1) if line.strip())
    for count, (number, line) in enumerate(lines):
        if count == 0 and line.lstrip().startswith("["):
            items = enumerate(_parse_json(read_text(path), path), start=1)
            yield from ((f"item {n}", item) for n, item in items)
            return
        yield f"line {number}", _parse_json(line, path, number)


def _lines(path: Path) -> Iterator[str]:
    unfinished = ""
    for block in read_blocks(path):
        *lines, unfinished = (unfinished + block).split("\n")
        yield from lines
    yield unfinished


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
