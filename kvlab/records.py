"""The one reader of users' tables: JSONL, JSON, CSV, TSV and Parquet."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from kvlab.errors import KvlabError, import_extra
from kvlab.text_files import is_unicode, read_lines

_LONGEST_TITLE = 20  # lines above a header
_LONGEST_VALUE = 2**31 - 1  # characters in a CSV field or a JSON array

Rows = Iterator[tuple[str, Any]]  # each with its place, for messages


def holds_records(path: Path) -> bool:
    return _kind(path) in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def field_name(name: object) -> str:
    """The same for `Correct Answer` and `correct_answer`."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def read_field(path: Path, field: str, remedy: str) -> Iterator[str]:
    for place, row in _rows(path, [field_name(field)]):
        spellings = [key for key in row if field_name(key) == field_name(field)]
        key = spellings[0] if len(spellings) == 1 else field
        if key not in row:
            raise KvlabError(f"{path}, {place}: no field {field!r} among {list(row)}. {remedy}")
        if not isinstance(text := row[key], str) or not is_unicode(text):
            raise KvlabError(f"{path}, {place}: {key!r} must be text, but is {text!r:.60}.")
        yield text


def read_rows(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Under each field's `field_name`. The header is the first line with one of `wanted`."""
    for place, row in _rows(path, wanted):
        _check_distinct([field_name(key) for key in row], wanted, f"{path}, {place}")
        yield place, {field_name(key): value for key, value in row.items()}


def has_semicolons(path: Path, wanted: Collection[str]) -> bool:
    """As spreadsheets save a table where the comma is the decimal mark."""
    top = itertools.islice(read_lines(path), _LONGEST_TITLE + 1)
    return _kind(path) in (".csv", ".tsv") and _find_header(top, wanted, ",")[1] == ";"


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise KvlabError(f"{path}, line {line}: not JSON ({error.msg}). Correct it.") from error


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _rows(path: Path, wanted: Collection[str]) -> Rows:
    if _kind(path) in (".csv", ".tsv"):
        rows = _csv_rows(path, wanted)
    else:
        rows = _parquet_rows(path) if _kind(path) == ".parquet" else _json_rows(path)
    for place, row in rows:
        if not isinstance(row, dict):
            example = f'{{"{next(iter(wanted))}": "..."}}'
            raise KvlabError(f"{path}, {place}: expected an object such as {example}.")
        yield place, row


def _check_distinct(names: list[str], wanted: Collection[str], place: str) -> None:
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise KvlabError(f"{place}: two fields are named {twice[0]!r}. Rename one.")


def _csv_rows(path: Path, wanted: Collection[str]) -> Rows:
    csv.field_size_limit(_LONGEST_VALUE)
    lines = read_lines(path)
    top = list(itertools.islice(lines, _LONGEST_TITLE + 1))
    skipped, delimiter = _find_header(top, wanted, "\t" if _kind(path) == ".tsv" else ",")
    reader = csv.reader(itertools.chain(top[skipped:], lines), delimiter=delimiter, strict=True)
    try:
        header = next(reader, [])
        _check_distinct([*map(field_name, header)], wanted, f"{path}, line {skipped + 1}")
        while header and not header[-1].strip():
            header.pop()
        for row in reader:
            if not "".join(row).strip() or row[: len(header)] == header:  # of joined files
                continue
            if len(row) < len(header) or "".join(row[len(header) :]).strip():
                raise csv.Error("the row and the header differ in length")
            yield f"line {skipped + reader.line_num}", dict(zip(header, row, strict=False))
    except csv.Error as error:
        line = skipped + reader.line_num
        raise KvlabError(f"{path}, line {line}: {error}. Check its quotes.") from error


def _find_header(lines: Iterable[str], wanted: Collection[str], usual: str) -> tuple[int, str]:
    """Of the lines that name a wanted field, the first with the most fields, and its delimiter."""
    best, found = (False, 0), (0, usual)
    for number, line in enumerate(lines):
        for delimiter in (usual, *",;\t|"):
            names = [
                field_name(x)
                for x in next(csv.reader([line], delimiter=delimiter), [])
                if x.strip()
            ]
            named = any(name in wanted for name in names)
            # If none does, the first line serves, for a message that lists what it has.
            if (named or number == 0) and (named, len(names)) > best:
                best, found = (named, len(names)), (number, delimiter)
        if best[0] and best[1] > 1:
            break
    return found


def _parquet_rows(path: Path) -> Rows:
    import_extra("pyarrow", "parquet")
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"row {n}", row) for n, row in enumerate(rows, start=1))
    except (OSError, ValueError) as error:
        raise KvlabError(f"Cannot read {path} as Parquet ({error}). Check the file.") from error


def _json_rows(path: Path) -> Rows:
    """JSONL is read a line at a time, but an array all at once."""
    lines, first = read_lines(path), True
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        if first and line.lstrip().startswith("["):
            items = parse_json(_joined(itertools.chain([line], lines), path), path, number)
            yield from ((f"item {n}", item) for n, item in enumerate(items, start=1))
            return
        first = False
        yield f"line {number}", parse_json(line.rstrip("\n"), path, number)


def _joined(lines: Iterable[str], path: Path) -> str:
    held, size = [], 0
    for line in lines:
        if (size := size + len(line)) > _LONGEST_VALUE:
            raise KvlabError(f"{path} is one JSON array of over 2 GiB. Save it as JSONL.")
        held.append(line)
    return "".join(held)
