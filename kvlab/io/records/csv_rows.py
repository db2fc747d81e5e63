"""Reads CSV and TSV tables as spreadsheets save them and as people type them."""

import csv
import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kvlab.errors import KvlabError
from kvlab.io.records.fields import PlacedRecords, as_record, field_name
from kvlab.io.text_files import LONGEST_LINE, read_lines, too_long

_MAX_TITLE_LINES = 20  # above a header
_MAX_RECORD_LINES = 250_000
_LONGEST_HEADER = 1 << 16  # characters of a line in which to look for the header's names
_SAMPLED_RECORDS = 10_000  # by which to judge whether a table has cells of several lines
_BRACKETED = re.compile(r"[(\[{][^()\[\]{}\n]*+[)\]}]")
_JOINED = (
    "quotation marks join these lines, but each could be a row. If they are rows, put each cell "
    'that has a mark in quotes, with its own doubled: """Hi, she said". If they are one row, put '
    "the header's names in quotes."
)


class _Record(NamedTuple):
    line: int  # the number of its first line
    cells: list[str]
    lines: list[str]  # as they stand in the file


def csv_rows(path: Path, wanted: Collection[str], usual: str, encoding: str) -> PlacedRecords:
    """Yields each row as a dict by the header's names.

    Args:
        wanted: Field names by which to recognise the header.
        usual: The delimiter, unless another splits the header better.
    """
    delimiter, records = open_table(path, wanted, usual, encoding)
    _, header, header_lines = next(records, (0, [], [""]))
    while header and not header[-1].strip():
        header.pop()

    def is_in_doubt(record: _Record) -> bool:
        return _may_be_several_rows(record, delimiter, len(header))

    @functools.cache
    def trusts_quotes() -> bool:
        """True if the header is quoted, or three in four multi-line records are beyond doubt."""
        if header_lines[0].lstrip().startswith('"'):
            return True
        sample = itertools.islice(open_table(path, wanted, usual, encoding)[1], _SAMPLED_RECORDS)
        doubts = [is_in_doubt(x) for x in sample if len(x.lines) > 1]
        return doubts.count(False) >= 3 * max(doubts.count(True), 1)

    has_warned = False
    for record in records:
        line, row, lines = record
        if not "".join(row).strip() or row[: len(header)] == header:  # as in concatenated files
            continue
        if len(row) < len(header) or "".join(row[len(header) :]).strip():
            raise KvlabError(
                f"{path}, line {line}: the row and the header differ in length. Check its quotes."
            )
        if is_in_doubt(record) and not (has_warned or trusts_quotes()):
            if _are_tab_separated_rows(lines, delimiter, len(header)):
                for number, text in enumerate(lines, start=line):
                    if len(cells := text.rstrip("\r\n").split("\t")) > 1:
                        yield f"line {number}", as_record(zip(header, cells, strict=False))
                continue
            doubt = f"{path}, lines {line} to {line + len(lines) - 1}: {_JOINED}"
            if len(header) > 1:
                raise KvlabError(doubt)
            # In one column every cell of several lines is in doubt, and most of them are meant.
            logging.getLogger("kvlab").warning(f"{doubt} They are read as one row.")
            has_warned = True
        yield f"line {line}", as_record(zip(header, row, strict=False))


def open_table(
    path: Path, wanted: Collection[str], usual: str, encoding: str
) -> tuple[str, Iterator[_Record]]:
    """Returns a table's delimiter, and its records from the header on."""
    lines = read_lines(path, encoding, keep_endings=True)
    top = list(itertools.islice(lines, _MAX_TITLE_LINES + 1))
    skipped, delimiter = _find_header(top, wanted, usual)
    unpad = _padding_remover("".join(top[skipped:][:1]), delimiter)
    lines = itertools.chain(top[skipped:], lines)
    return delimiter, _records(path, lines, delimiter, unpad, skipped)


def _are_tab_separated_rows(lines: list[str], delimiter: str, columns: int) -> bool:
    """Returns whether each line of a TSV record has exactly a row's cells.

    Text holds commas anywhere, but tabs only as indentation, so this is no cell with line breaks.
    """
    rows = [x for x in lines if x.strip()]
    whole = (x.rstrip().count("\t") == columns - 1 and not x.startswith("\t") for x in rows)
    return delimiter == "\t" and columns > 1 and len(rows) > 1 and all(whole)


def _may_be_several_rows(record: _Record, delimiter: str, columns: int) -> bool:
    """Returns whether a record's lines would be rows if its line breaks were not quoted.

    A stray quote in each of two rows gives such a record, and so can a valid cell.
    """
    cells, lines = record.cells[:columns], record.lines
    if len(lines) == 1:
        return False
    if lines[-1].endswith("\r\n") and not any(x.endswith("\r\n") for x in lines[:-1]):
        return False  # Excel and Python's csv end rows with CRLF, and a cell's lines with LF
    if any(re.search(r'"\w[^"\n]*+"', x) for x in cells if "\n" in x):
        return False  # a quotation whose marks were doubled on purpose
    if columns == 1 or _are_tab_separated_rows(lines, delimiter, columns):
        return True
    parts = (_BRACKETED.sub("_", x) if "\n" in x else "_" for x in cells)  # as in f(a,b)
    rows = [x.lstrip("\t") for x in delimiter.join(parts).split("\n") if x.strip()]
    whole = sum(x.count(delimiter) >= columns - 1 for x in rows)
    if whole < 2 or whole <= len(rows) / 2:
        return False
    ends = [rows[0], rows[-1]]
    if f'{delimiter} "' not in lines[0] and f'"{delimiter} ' not in lines[-1]:
        # Where the cells are not spaced, a delimiter before a space is a sentence's punctuation.
        ends = [x.replace(f"{delimiter} ", " ") for x in ends]
    return all(x.count(delimiter) >= columns - 1 for x in ends)


def _padding_remover(header: str, delimiter: str) -> Callable[[str], str]:
    """Returns a function that removes the spaces typed around a line's cells.

    No CSV writer puts spaces around a quoted cell, so those always go. Spaces before another cell
    may be its indentation, and go only if the header is typed as "id, text" too.
    """
    is_padded = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
    mark, opened = re.escape(delimiter), r'"[^"]*+(?:""[^"]*+)*+'
    closed = rf' *+({opened}") *+(?={mark}|$)'
    others = rf' *+({opened}\Z)| ++(?!")' if is_padded else rf"({opened}\Z)"
    remove = functools.partial(re.compile(rf"(?<![^{mark}])(?:{closed}|{others})").sub, r"\1\2")
    return lambda line: remove(line) if is_padded or ' "' in line or '" ' in line else line


def _records(
    path: Path, lines: Iterable[str], delimiter: str, unpad: Callable[[str], str], skipped: int
) -> Iterator[_Record]:
    """Parses the lines that follow `skipped` others, and enforces the limits on a record."""
    first, size, held = skipped + 1, 0, list[str]()

    def tracked_lines() -> Iterator[str]:
        nonlocal size
        for stored in lines:
            line = stored.replace("\r\n", "\n").replace("\r", "\n")
            if (size := size + len(line)) > LONGEST_LINE + 1:
                raise too_long(path, first)
            if len(held) == _MAX_RECORD_LINES:
                raise csv.Error(f"the record is past the limit of {_MAX_RECORD_LINES:,} lines")
            held.append(stored)
            # A record's later lines start inside a quoted cell.
            yield unpad(line) if len(held) == 1 else unpad(f'"{line}')[1:]

    try:
        for row in csv.reader(tracked_lines(), delimiter=delimiter, strict=True):
            yield _Record(first, row, held)
            first, size, held = first + len(held), 0, []
    except csv.Error as error:
        place = f"line {first}" if len(held) < 2 else f"lines {first} to {first + len(held) - 1}"
        raise KvlabError(
            f"{path}, {place}: {str(error).replace(chr(9), 'tab')}. A cell that starts with a "
            'quotation mark must be put in quotes, with its own doubled: """Hi"" she said".'
        ) from error


def _find_header(lines: Iterable[str], wanted: Collection[str], usual: str) -> tuple[int, str]:
    """Returns the index and the delimiter of the first line that names the most wanted fields.

    If no line names one, the first line serves, so that a message can list its fields.
    """
    csv.field_size_limit(2**31 - 1)  # the limit on a record applies instead
    best, found = (0, False), (0, usual)
    for number, line in enumerate(lines):
        counts = {}
        for delimiter in (usual, *",;\t|"):
            start = [line[:_LONGEST_HEADER]]
            cells = next(csv.reader(start, delimiter=delimiter, skipinitialspace=True), [])
            names = [field_name(x) for x in cells if x.strip()]
            counts[delimiter] = len(set(names).intersection(wanted)), len(names)
        delimiter = max(counts, key=counts.__getitem__)
        named, fields = counts[delimiter]
        # A title may be one wanted word, so a line of several fields outranks a line of one.
        if number == 0 or (named and (named, fields > 1) > best):
            best, found = (named, fields > 1), (number, delimiter)
    return found
