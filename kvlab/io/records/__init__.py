"""Reads records from users' JSONL, JSON, CSV, TSV and Parquet files."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from kvlab.errors import KvlabError, import_extra
from kvlab.io.records.csv_rows import csv_rows, open_table
from kvlab.io.records.fields import PlacedRecords, as_record
from kvlab.io.records.fields import field_name as field_name
from kvlab.io.records.fields import is_repeated as is_repeated
from kvlab.io.records.json_rows import DEEPEST as DEEPEST
from kvlab.io.records.json_rows import json_rows
from kvlab.io.records.json_rows import parse_json as parse_json
from kvlab.io.text_files import is_unicode

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def holds_records(path: Path) -> bool:
    """Returns whether a file's extension marks it as records rather than plain text."""
    return _kind(path) in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def is_delimited(path: Path) -> bool:
    """Returns whether a file's extension marks it as CSV or TSV."""
    return _kind(path) in _DELIMITERS


def read_field(path: Path, field: str, remedy: str, encoding: str = "utf-8") -> Iterator[str]:
    """Yields one text field of every record. `remedy` ends the message for one that lacks it."""
    name = field_name(field)
    for place, row in _rows(path, [name], encoding):
        if not (spellings := [key for key in row if field_name(key) == name]):
            raise KvlabError(
                f"{path}, {place}: no field {field!r} among {list(row)!s:.400}. {remedy}"
            )
        # JSON's keys are case-sensitive, so there the exact spelling decides between two.
        keys = [field] if field in row and not is_delimited(path) else spellings
        if len(keys) > 1 or is_repeated(row, keys[0]):
            raise KvlabError(f"{path}, {place}: two fields are named {name!r}. Rename one.")
        if not isinstance(text := row[keys[0]], str) or not is_unicode(text):
            raise KvlabError(f"{path}, {place}: {keys[0]!r} must be text, but is {text!r:.60}.")
        yield text


def read_rows(
    path: Path, wanted: Collection[str], encoding: str = "utf-8"
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record as (its location for error messages, its values by snake-case name).

    `wanted` lists the expected field names, by which a table's header line is found. Duplicate
    fields are not refused here: the caller checks those that it uses with `is_repeated`.
    """
    for place, row in _rows(path, wanted, encoding):
        yield place, as_record((field_name(key), value) for key, value in row.items())


def has_semicolons(path: Path, wanted: Collection[str], encoding: str) -> bool:
    """Returns whether semicolons delimit a table, as they do in locales with a decimal comma."""
    return is_delimited(path) and open_table(path, wanted, ",", encoding)[0] == ";"


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _rows(path: Path, wanted: Collection[str], encoding: str) -> PlacedRecords:
    if is_delimited(path):
        rows = csv_rows(path, wanted, _DELIMITERS[_kind(path)], encoding)
    elif _kind(path) == ".parquet":
        rows = _parquet_rows(path)
    else:
        rows = json_rows(path, wanted, encoding)
    for place, row in rows:
        if not isinstance(row, dict):
            example = f'{{"{next(iter(wanted))}": "..."}}'
            raise KvlabError(f"{path}, {place}: expected an object such as {example}.")
        yield place, row


def _parquet_rows(path: Path) -> PlacedRecords:
    import_extra("pyarrow", "parquet")
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"row {n}", row) for n, row in enumerate(rows, start=1))
    except (OSError, ValueError) as error:
        raise KvlabError(f"Cannot read {path} as Parquet ({error}). Check the file.") from error
