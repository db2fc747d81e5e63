"""Renders a table as text, without truncating a number or a word or splitting one over lines."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence

from rich.box import Box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from kvlab.errors import printable

_LONGEST_LABEL = 16  # a first column up to this wide stays in the table
_RULE_UNDER_HEADER = Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)
_GAP = 2  # between columns: one space of padding and one of the box

Cells = Sequence[str]


def table_lines(headings: Cells, rows: Sequence[Cells], width: int) -> Iterator[str]:
    """Yields the lines of a table for a screen `width` columns wide.

    To fit, headings and sentences wrap between words. If that is not enough, each long name in the
    first column becomes the title of its own table. A table that still does not fit is wider.
    """
    headings, *rows = ([*map(printable, row)] for row in (headings, *rows))
    lines = _render(headings, rows, width)
    has_long_name = len(headings) > 1 and any(cell_len(row[0]) > _LONGEST_LABEL for row in rows)
    if not has_long_name or max(map(cell_len, lines)) <= width:
        yield from lines
        return
    for name, group in itertools.groupby(rows, key=lambda row: row[0]):
        yield f"{name}:"
        yield from _render(headings[1:], [row[1:] for row in group], width)


def _render(headings: Cells, rows: Sequence[Cells], width: int) -> list[str]:
    columns, gaps = list(zip(headings, *rows, strict=True)), _GAP * (len(headings) - 1)
    fits = sum(max(map(cell_len, column)) for column in columns) + gaps <= width
    table = Table(box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    needed = gaps
    for index, (heading, *cells) in enumerate(columns):
        wraps = index > 0 and any(re.search(r"[a-z]{2}\W? [a-z]{2}", cell) for cell in cells)
        unbroken = [*heading.split(), *(" ".join(cells).split() if wraps else cells)]
        needed += (least := max(map(cell_len, unbroken), default=0))
        table.add_column(
            heading,
            justify="left" if wraps or index == 0 else "right",
            width=None if wraps or fits else least,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(
        file=text,
        width=max(width, needed),
        emoji=False,
        markup=False,
        color_system=None,
        force_jupyter=False,
    ).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]
