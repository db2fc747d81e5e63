"""The one reader of users' tables: JSONL, JSON, CSV, TSV and Parquet."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from kvlab.errors import KvlabError, import_extra
from kvlab.io.records.csv_rows import csv_rows, delimiter_of
from kvlab.io.records.fields import Rows, check_distinct
from kvlab.io.records.fields import field_name as field_name
from kvlab.io.records.json_rows import DEEPEST as DEEPEST
from kvlab.io.records.json_rows import json_rows
from kvlab.io.records.json_rows import parse_json as parse_json
from kvlab.io.text_files import is_unicode

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def holds_records(path: Path) -> bool:
    return _kind(path) in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_field(path: Path, field: str, remedy: str) -> Iterator[str]:
    for place, row in _rows(path, [field_name(field)]):
        spellings = [key for key in row if field_name(key) == field_name(field)]
        key = spellings[0] if len(spellings) == 1 else field
        if key not in row:
            raise KvlabError(
                f"{path}, {place}: no field {field!r} among {list(row)!s:.400}. {remedy}"
            )
        if not isinstance(text := row[key], str) or not is_unicode(text):
            raise KvlabError(f"{path}, {place}: {key!r} must be text, but is {text!r:.60}.")
        yield text


def read_rows(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Under each field's `field_name`. The header is the first line with one of `wanted`."""
    for place, row in _rows(path, wanted):
        check_distinct(row, wanted, f"{path}, {place}")
        yield place, {field_name(key): value for key, value in row.items()}


def has_semicolons(path: Path, wanted: Collection[str]) -> bool:
    """As spreadsheets save a table where the comma is the decimal mark."""
    return _kind(path) in _DELIMITERS and delimiter_of(path, wanted) == ";"


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _rows(path: Path, wanted: Collection[str]) -> Rows:
    if _kind(path) in _DELIMITERS:
        rows = csv_rows(path, wanted, _DELIMITERS[_kind(path)])
    else:
        rows = _parquet_rows(path) if _kind(path) == ".parquet" else json_rows(path, wanted)
    for place, row in rows:
        if not isinstance(row, dict):
            example = f'{{"{next(iter(wanted))}": "..."}}'
            raise KvlabError(f"{path}, {place}: expected an object such as {example}.")
        yield place, row


def _parquet_rows(path: Path) -> Rows:
    import_extra("pyarrow", "parquet")
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"row {n}", row) for n, row in enumerate(rows, start=1))
    except (OSError, ValueError) as error:
        raise KvlabError(f"Cannot read {path} as Parquet ({error}). Check the file.") from error
