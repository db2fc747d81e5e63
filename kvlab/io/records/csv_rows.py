"""Reads CSV and TSV tables as spreadsheets save them and as people type them."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from kvlab.errors import KvlabError
from kvlab.io.records.fields import Rows, as_record, field_name
from kvlab.io.text_files import LONGEST_LINE, read_lines, too_long

_LONGEST_TITLE = 20  # lines above a header
_MOST_LINES = 250_000  # in one record
_LONGEST_HEADER = 1 << 16  # characters of a line in which to look for the header's names


def csv_rows(path: Path, wanted: Collection[str], usual: str, encoding: str) -> Rows:
    """Yields each row as a dict by the header's names.

    Args:
        wanted: Field names by which to recognise the header.
        usual: The delimiter, unless another splits the header better.
    """
    lines = read_lines(path, encoding)
    top = list(itertools.islice(lines, _LONGEST_TITLE + 1))
    skipped, delimiter = _find_header(top, wanted, usual)
    header_line = "".join(top[skipped:][:1])
    unpad = _padding_remover(header_line, delimiter)
    records = _records(path, itertools.chain(top[skipped:], lines), delimiter, unpad, skipped)
    _, header, _ = next(records, (0, [], []))
    while header and not header[-1].strip():
        header.pop()
    # Whoever quotes the header's names knows the rules, and leaves no stray quotation mark.
    trusts_quotes = header_line.lstrip().startswith('"')
    for line, row, row_lines in records:
        if not "".join(row).strip() or row[: len(header)] == header:  # as in concatenated files
            continue
        if len(row) < len(header) or "".join(row[len(header) :]).strip():
            raise KvlabError(
                f"{path}, line {line}: the row and the header differ in length. Check its quotes."
            )
        in_doubt = not trusts_quotes and len(row_lines) > 1 and len(header) > 1
        if in_doubt and delimiter == "\t" and _are_tab_separated_rows(row_lines, len(header)):
            for number, text in enumerate(row_lines, start=line):
                if len(cells := text.rstrip("\n").split("\t")) > 1:
                    yield f"line {number}", as_record(zip(header, cells, strict=False))
            continue
        if in_doubt and _may_be_several_rows(row[: len(header)], row_lines, delimiter):
            raise KvlabError(
                f"{path}, lines {line} to {line + len(row_lines) - 1}: quotation marks join these "
                "lines, but each could be a row. If they are rows, put each cell that has a mark "
                'in quotes, with its own doubled: """Hi, she said". If they are one row, put the '
                "header's names in quotes."
            )
        yield f"line {line}", as_record(zip(header, row, strict=False))


def delimiter_of(path: Path, wanted: Collection[str], encoding: str) -> str:
    """Returns the delimiter of a table's header."""
    top = itertools.islice(read_lines(path, encoding), _LONGEST_TITLE + 1)
    return _find_header(top, wanted, ",")[1]


def _are_tab_separated_rows(lines: list[str], columns: int) -> bool:
    """Returns whether each line of a TSV record has exactly a row's cells.

    Text holds commas anywhere, but tabs only as indentation, so this is no cell with line breaks.
    """
    rows = [x for x in lines if x.strip()]
    whole = (x.rstrip().count("\t") == columns - 1 and not x.startswith("\t") for x in rows)
    return len(rows) > 1 and all(whole)


def _may_be_several_rows(cells: list[str], lines: list[str], delimiter: str) -> bool:
    """Returns whether a record's lines would each be a row if its line breaks were not quoted.

    A stray quote in each of two rows gives such a record, and so can a valid cell.
    """
    if any('"' in x for x in cells if "\n" in x):  # only a writer of quoted cells doubles a mark
        return False
    text = delimiter.join(x if "\n" in x else x.replace(delimiter, "_") or "_" for x in cells)
    rows = [x.lstrip("\t") for x in text.split("\n") if x.strip()]
    if len(rows) < 2 or any(x.count(delimiter) < len(cells) - 1 for x in rows):
        return False
    ends = [rows[0], rows[-1]]
    if f'{delimiter} "' not in lines[0] and f'"{delimiter} ' not in lines[-1]:
        # Where the cells are not spaced, a delimiter before a space is a sentence's punctuation.
        ends = [x.replace(f"{delimiter} ", " ") for x in ends]
    return all(x.count(delimiter) >= len(cells) - 1 for x in ends)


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
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each record's first line number, its cells, and the lines that it was read from."""
    first, size, held = skipped + 1, 0, list[str]()

    def tracked_lines() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > LONGEST_LINE + 1:
                raise too_long(path, first)
            if len(held) == _MOST_LINES:
                raise csv.Error(f"the record is past the limit of {_MOST_LINES:,} lines")
            held.append(line)
            # A record's later lines start inside a quoted cell.
            yield unpad(line) if len(held) == 1 else unpad(f'"{line}')[1:]

    try:
        for row in csv.reader(tracked_lines(), delimiter=delimiter, strict=True):
            yield first, row, held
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
