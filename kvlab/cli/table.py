"""Lays out a table so that no number or word is cut, or split over lines."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

_GAP = "  "
_LONGEST_LABEL = 16  # a first column up to this wide stays in the table

Row = Sequence[str]


def table_lines(headings: Row, rows: Sequence[Row], width: int) -> Iterator[str]:
    """Yields the lines of a table for a screen `width` columns wide.

    To fit, headings and sentences wrap between words. If that is too little, long names in the
    first column get lines of their own. A table that still does not fit is wider than `width`.
    """
    widths = _widths(headings, rows, width)
    if _total(widths) <= width or widths[0] <= _LONGEST_LABEL or len(headings) == 1:
        yield from _header(headings, rows, widths)
        for row in rows:
            yield from _lines(row, rows, widths)
        return
    headings, rest = headings[1:], [row[1:] for row in rows]
    widths = _widths(headings, rest, width)
    yield from _header(headings, rest, widths)
    for name, group in itertools.groupby(rows, key=lambda row: row[0]):
        yield f"{name}:"
        for row in group:
            yield from _lines(row[1:], rest, widths)


def _widths(headings: Row, rows: Sequence[Row], width: int) -> list[int]:
    """Starts each column at its widest unbreakable piece, and widens it while there is room."""
    widths, wishes = [], []
    for index, (heading, *cells) in enumerate(zip(headings, *rows, strict=True)):
        wraps = index > 0 and any(map(_is_sentence, cells))
        pieces = [*heading.split(), *(" ".join(cells).split() if wraps else cells)]
        widths.append(max(map(cell_len, pieces), default=0))
        wishes.append(max(map(cell_len, [heading, *cells])))
    for index in sorted(range(len(widths)), key=lambda i: wishes[i] - widths[i]):
        widths[index] += max(min(wishes[index] - widths[index], width - _total(widths)), 0)
    return widths


def _header(headings: Row, rows: Sequence[Row], widths: list[int]) -> Iterator[str]:
    yield from _lines(headings, rows, widths)
    yield "-" * _total(widths)


def _lines(row: Row, rows: Sequence[Row], widths: list[int]) -> Iterator[str]:
    """Yields one row. Names and sentences stand to the left, and numbers to the right."""
    left = [i == 0 or any(_is_sentence(x[i]) for x in rows) for i in range(len(row))]
    cells = (_wrapped(cell, width) for cell, width in zip(row, widths, strict=True))
    for pieces in itertools.zip_longest(*cells, fillvalue=""):
        padded = (
            x + " " * (width - cell_len(x)) if is_left else " " * (width - cell_len(x)) + x
            for x, width, is_left in zip(pieces, widths, left, strict=True)
        )
        yield _GAP.join(padded).rstrip()


def _wrapped(cell: str, width: int) -> list[str]:
    if cell_len(cell) <= width:
        return [cell]
    return textwrap.wrap(cell, width, break_long_words=False, break_on_hyphens=False)


def _is_sentence(cell: str) -> bool:
    return bool(re.search(r"[a-z]{2}\W? [a-z]{2}", cell))


def _total(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)
