"""Normalises the names and values of a record's fields, whichever program wrote them."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

PlacedRecords = Iterator[
    tuple[str, Any]
]  # each record follows its place in the file, such as "line 3"
_REPEATED = "#2"
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""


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


def as_text(value: Any) -> str:
    """Returns a cell as stripped text. None and NaN are empty, and a list is comma-separated."""
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    return "" if value is None or value != value else str(value).strip()


def as_list(value: Any) -> Any:
    """Parses a cell that holds a list of strings, as JSON, pandas and NumPy write one."""
    if isinstance(value, str) and re.fullmatch(rf"\s*\[\s*(?:{_QUOTED}[\s,]*)+\]\s*", value):
        try:
            return json.loads(value)
        except ValueError:
            try:  # one at a time, since NumPy writes no commas and Python would join them
                return [ast.literal_eval(item) for item in re.findall(_QUOTED, value)]
            except (SyntaxError, ValueError):
                return value
    return value
