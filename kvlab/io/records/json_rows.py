"""Reads JSON records as a stream: JSONL, pretty-printed objects, or an array of any size.

The standard library parses each record. ijson would refuse the NaN that Python writes for a blank
cell, replace half a surrogate pair with "?", and name no line in its errors.
"""

import itertools
import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kvlab.errors import KvlabError
from kvlab.io.records.fields import PlacedRecords, as_record, field_name
from kvlab.io.text_files import LONGEST_LINE, read_blocks, too_long

DEEPEST = 100  # levels of lists and mappings, in JSON and in YAML

_SPACE = re.compile(r"\s*")
_TOO_DEEP = f"nested past the limit of {DEEPEST} levels"
_LONGEST_LITERAL = len("-Infinity")


def parse_json(text: str, path: Path) -> Any:
    """Parses a whole JSON document. `path` names it in error messages."""
    try:
        return _within_depth(json.loads(text))
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        raise KvlabError(f"{path}, line {line}: {_problem(error)}. Correct it.") from None


def json_rows(path: Path, wanted: Collection[str], encoding: str) -> PlacedRecords:
    """Yields each record. A file such as {"data": [...]} gives the records of its one list."""
    rows = _values(_Stream(path, encoding))
    first = list(itertools.islice(rows, 1))
    if first and (inner := _wrapped_records(first[0][1], wanted)):
        second = list(itertools.islice(rows, 1))
        first = first + second if second else [(f"item {n}", x) for n, x in enumerate(inner, 1)]
    yield from itertools.chain(first, rows)


def _values(stream: "_Stream") -> PlacedRecords:
    """Yields the values at the top level, or the items of the arrays there."""
    while stream.peek():
        if not stream.accept("["):
            yield f"line {stream.line}", stream.value(whole_line=True)
            continue
        for number in itertools.count(1):
            if stream.accept("]"):
                break
            if number > 1 and not stream.accept(","):
                raise stream.error("not JSON (Expecting ',' or ']')")
            yield f"item {number}", stream.value()


def _wrapped_records(value: Any, wanted: Collection[str]) -> list[Any] | None:
    """Returns an object's only list of records, unless the object is itself a record."""

    def is_record(x: Any) -> bool:
        return isinstance(x, dict) and any(field_name(key) in wanted for key in x)

    if not isinstance(value, dict) or is_record(value):
        return None
    lists = [x for x in value.values() if isinstance(x, list) and x and is_record(x[0])]
    return lists[0] if len(lists) == 1 else None


class _Stream:
    """A cursor in a file's text that buffers little more than the JSON value being parsed."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._blocks = path, read_blocks(path, encoding)
        self._text, self._at, self.line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=as_record)

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self, whole_line: bool = False) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                _within_depth(value)
                break
            except json.JSONDecodeError as error:
                near_end = error.pos + _LONGEST_LITERAL >= len(self._text)
                may_go_on = near_end or error.msg.startswith("Unterminated string")
                if not (may_go_on and self._read_more(whole_line)):
                    last = min(error.pos, len(self._text.rstrip()))
                    later = self._text.count("\n", self._at, last)
                    where = f", on line {self.line + later}" if later else ""
                    raise self.error(f"not JSON ({error.msg}{where})") from None
            except (ValueError, RecursionError) as error:
                raise self.error(_problem(error)) from None
        if end - self._at > LONGEST_LINE:
            raise self._too_long()
        self._move_to(end)
        return value

    def error(self, problem: str) -> KvlabError:
        return KvlabError(f"{self._path}, line {self.line}: {problem}. Correct it.")

    def _move_to(self, index: int) -> None:
        self.line += self._text.count("\n", self._at, index)
        self._at = index

    def _read_more(self, whole_line: bool = False) -> bool:
        """Grows the buffer eightfold, so that a long record is parsed only a few times.

        With `whole_line`, reads on to the line's end, and refuses a long line without parsing it.
        """
        parts = [self._text[self._at :]]
        size, open_line = len(parts[0]), whole_line and "\n" not in parts[0]
        if size > LONGEST_LINE:
            raise self._too_long()
        target = min(8 * size, LONGEST_LINE)
        while (size <= target or open_line) and (block := next(self._blocks, "")):
            parts.append(block)
            size, open_line = size + len(block), open_line and "\n" not in block
            if open_line and size > LONGEST_LINE:
                raise self._too_long()
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _too_long(self) -> KvlabError:
        remedy = 'Split it. If it wraps many records, as {"data": [...]} does, save only the list.'
        return too_long(self._path, self.line, remedy)


def _within_depth(value: Any) -> Any:
    """Returns the value, and refuses one that is nested deeper than `DEEPEST`."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(DEEPEST):
        inside = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [y for x in inside for y in x if type(y) in (dict, list)]):
            return value
    raise KvlabError(_TOO_DEEP)


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON ({error.msg})"
    if isinstance(error, KvlabError):
        return str(error)
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    return f"a number is past the limit of {sys.get_int_max_str_digits():,} digits"
