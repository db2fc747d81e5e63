"""Renders configs and results as HTML for notebooks. All text is escaped."""

import dataclasses
import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


class Shown:
    """A mixin that shows a dataclass in a notebook as a table, followed by `_illustrated()`."""

    def _repr_html_(self) -> str:
        return fields_table(self) + self._illustrated()

    def _illustrated(self) -> str:
        return ""


def table(rows: Iterable[Sequence[Any]], headings: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>{}</tr>".format(
            "".join(f'<{tag} style="text-align: left">{_cell(x)}</{tag}>' for x in cells)
        )

    lines = [line("th", headings)] * bool(headings) + [line("td", row) for row in rows]
    return f"<table>{''.join(lines)}</table>"


def fields_table(result: Any, without: Sequence[str] = ()) -> str:
    """Returns an HTML table of a dataclass's fields, except None and `repr=False` ones."""
    names = [x.name for x in dataclasses.fields(result) if x.repr and x.name not in without]
    return table((name, value) for name in names if (value := getattr(result, name)) is not None)


def paragraph(text: str) -> str:
    return f'<p style="white-space: pre-wrap">{html.escape(text)}</p>'


def shaded(tokens: Iterable[tuple[str, float]]) -> str:
    """Returns HTML for (text, share) pairs, shaded green by their share, and faded at 0."""
    spans = "".join(
        f'<span style="background: rgba(0, 158, 115, {0.6 * share:.2f}); '
        f'opacity: {1 if share else 0.45}">{html.escape(text)}</span>'
        for text, share in tokens
    )
    return f'<p style="white-space: pre-wrap; font-family: monospace">{spans}</p>'


def framed(report: Path) -> str:
    """Returns an HTML report inside an iframe, so that its styles do not affect the notebook."""
    page = html.escape(report.read_text("utf-8"))
    style = "width: 100%; height: 50rem; border: 0"
    return f'<div><iframe srcdoc="{page}" style="{style}"></iframe></div>'


def _cell(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        return fields_table(value)
    if isinstance(value, Mapping):
        return table(value.items())
    if isinstance(value, list) and any(map(dataclasses.is_dataclass, value)):
        return "".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else html.escape(str(value))
