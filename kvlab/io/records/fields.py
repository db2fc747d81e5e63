"""Normalises the names of a record's fields, so that they match in any case and spacing."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Rows = Iterator[tuple[str, Any]]  # each record follows its place in the file, such as "line 3"
_REPEATED = "#2"


def field_name(name: object) -> str:
    """Returns a name in snake case, so that `Correct Answer` becomes `correct_answer`."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def as_record(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a dict in which a repeated name gets a suffix, instead of replacing the first."""
    record: dict[str, Any] = {}
    for name, value in pairs:
        record[name + _REPEATED if name in record else name] = value
    return record


def is_repeated(record: Mapping[str, Any], name: str) -> bool:
    """Returns whether a record built by `as_record` had more than one field of this name."""
    return name + _REPEATED in record
