"""Reads CSV and TSV tables as spreadsheets save them and as people type them."""

import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from kvlab.errors import KvlabError
from kvlab.io.records.fields import Rows, check_distinct, field_name
from kvlab.io.text_files import LONGEST_LINE, read_lines, too_long

_LONGEST_TITLE = 20  # lines above a header
_MOST_LINES = 250_000  # in one record
_LONGEST_HEADER = 1 << 16  # characters of a line in which to look for the header's names


def csv_rows(path: Path, wanted: Collection[str], usual: str) -> Rows:
    """Yields each row under the header's names. The delimiter is `usual` unless another fits."""
    lines = read_lines(path)
    top = list(itertools.islice(lines, _LONGEST_TITLE + 1))
    skipped, delimiter = _find_header(top, wanted, usual)
    header_line = "".join(top[skipped : skipped + 1])
    per_row = header_line.count(delimiter)
    spaced = 0 < per_row == header_line.count(f"{delimiter} ")  # typed as "id, text"
    records = _records(path, itertools.chain(top[skipped:], lines), delimiter, spaced, skipped)
    _, header, _ = next(records, (0, [], []))
    check_distinct(header, wanted, f"{path}, line {skipped + 1}")
    quotes = _StrayQuotes(path, delimiter, spaced, per_row)
    while header and not header[-1].strip():
        header.pop()
    for line, row, row_lines in records:
        if not "".join(row).strip() or row[: len(header)] == header:  # of joined files
            continue
        if len(row) < len(header) or "".join(row[len(header) :]).strip():
            raise KvlabError(
                f"{path}, line {line}: the row and the header differ in length. Check its quotes."
            )
        quotes.check(line, row, row_lines)
        yield f"line {line}", dict(zip(header, row, strict=False))


def delimiter_of(path: Path, wanted: Collection[str]) -> str:
    return _find_header(itertools.islice(read_lines(path), _LONGEST_TITLE + 1), wanted, ",")[1]


def _records(
    path: Path, lines: Iterable[str], delimiter: str, spaced: bool, skipped: int
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each record's first line number, its cells, and the lines that it was read from."""
    first, size, held = skipped + 1, 0, list[str]()

    def noted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > LONGEST_LINE + 1:
                raise too_long(path, first)
            if len(held) == _MOST_LINES:
                raise csv.Error(f"the record is past the limit of {_MOST_LINES:,} lines")
            held.append(line)
            yield line

    try:
        for row in csv.reader(noted(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            yield first, row, held
            first, size, held = first + len(held), 0, []
    except csv.Error as error:
        place = f"line {first}" if len(held) < 2 else f"lines {first} to {first + len(held) - 1}"
        raise KvlabError(
            f"{path}, {place}: {str(error).replace(chr(9), 'tab')}. A cell that starts with a "
            'quotation mark must be put in quotes, with its own doubled: """Hi"" she said".'
        ) from error


class _StrayQuotes:
    """Notices when a stray quote in each of two rows makes one cell of the rows between them.

    The sign is a record of several lines, each of which would be a whole row by itself. A cell
    with line breaks can look the same, so this only warns if the table has one column, or has
    shown that its writer quotes cells.
    """

    def __init__(self, path: Path, delimiter: str, spaced: bool, per_row: int) -> None:
        self._path, self._delimiter = path, delimiter
        # In prose a space follows a comma. Between cells it does only if it does in the header.
        in_prose = delimiter in ",;" and not spaced
        self._splits = re.compile(re.escape(delimiter) + "(?! )" * in_prose)
        self._per_row = per_row  # delimiters
        self._quotes_cells = self._warned = False

    def check(self, line: int, row: list[str], lines: list[str]) -> None:
        if len(lines) == 1 or not self._look_like_rows(lines):
            special = (self._delimiter, "\n")
            self._quotes_cells = self._quotes_cells or any(x in y for x in special for y in row)
            return
        if self._warned or any('"' in cell for cell in row if "\n" in cell):  # it was doubled
            return
        problem = (
            f"{self._path}, lines {line} to {line + len(lines) - 1}: these look like separate "
            "rows, but quotation marks join them into one."
        )
        remedy = "If they are stray, double each, and put its cell in quotes."
        if self._per_row and not self._quotes_cells:
            raise KvlabError(f"{problem} {remedy} If it is one row, save the table as JSONL.")
        if self._per_row or not self._quotes_cells:
            logging.getLogger("kvlab").warning("%s They are read as one. %s", problem, remedy)
            self._warned = True

    def _look_like_rows(self, lines: list[str]) -> bool:
        counts = [len(self._splits.findall(line)) for line in lines if line.strip()]
        return len(counts) > 1 and set(counts) == {self._per_row}


def _find_header(lines: Iterable[str], wanted: Collection[str], usual: str) -> tuple[int, str]:
    """Of the lines that name a wanted field, the first with the most fields, and its delimiter."""
    csv.field_size_limit(2**31 - 1)  # the limit on a record applies instead
    best, found = (False, 0), (0, usual)
    for number, line in enumerate(lines):
        for delimiter in (usual, *",;\t|"):
            start = [line[:_LONGEST_HEADER]]
            cells = next(csv.reader(start, delimiter=delimiter, skipinitialspace=True), [])
            names = [field_name(x) for x in cells if x.strip()]
            named = any(name in wanted for name in names)
            # If none does, the first line serves, for a message that lists what it has.
            if (named or number == 0) and (named, len(names)) > best:
                best, found = (named, len(names)), (number, delimiter)
        if best[0] and best[1] > 1:
            break
    return found
