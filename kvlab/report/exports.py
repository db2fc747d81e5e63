"""Writes a report's table and figures for a paper: as CSV, as LaTeX and as PDF."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from kvlab.io.files import write_text
from kvlab.report import plots
from kvlab.report.provenance import Provenance, shareable

_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\, a bracket or a star would be read as its argument
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
}


def write_exports(
    folder: Path,
    provenance: Provenance,
    records: Sequence[Mapping[str, Any]],
    table: Sequence[Sequence[str]],
    figures: Mapping[str, Figure],
) -> None:
    """Writes results.csv, results.tex and a PDF file for each figure. Each names its origin.

    Args:
        records: The CSV file's rows, with unrounded numbers.
        table: The LaTeX table's headings, followed by its formatted rows.
    """
    origin, records, table = provenance.as_text(), shareable(records), shareable(table)
    write_text(folder / "results.csv", as_csv([{**x, **origin} for x in records]))
    write_text(folder / "results.tex", as_latex(table, origin))
    subject = " ".join(f"{name}: {text}." for name, text in origin.items())
    for name, figure in figures.items():
        plots.write_pdf(figure, folder / f"{name}.pdf", subject)


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Returns CSV text, with an apostrophe before any text that a spreadsheet would evaluate."""

    def inert(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, dict | list) else value
        is_formula = isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    columns, text = list({key: None for x in records for key in x}), io.StringIO()
    rows: list[list[Any]] = [columns, *([x.get(key) for key in columns] for x in records)]
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def as_latex(table: Sequence[Sequence[str]], comments: Mapping[str, str]) -> str:
    """Returns a tabular environment for the booktabs package, under one comment to a line."""
    heading, *rows = (" & ".join(map(_escaped, row)) + r" \\" for row in table)
    lines = [
        *(f"% {name}: {_one_line(text)}" for name, text in comments.items()),
        rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
        *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"),
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return _one_line(text).translate(str.maketrans(_LATEX))


def _one_line(text: str) -> str:
    return " ".join("".join(x if x.isprintable() else " " for x in text).split())
