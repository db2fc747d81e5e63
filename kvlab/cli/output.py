"""Results as JSON or as a table."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def print_json(result: Any) -> None:
    print(json.dumps(result, default=_plain, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    rest = (Column(heading, justify="right", overflow="fold") for heading in headings[1:])
    table = Table(
        Column(headings[0], no_wrap=True), *rest, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )
    for row in rows:
        table.add_row(*row)
    Console(markup=False).print(table)


def print_traffic(experts: Any) -> None:
    if experts is not None:
        moved = f"{experts.bytes_moved:,} bytes moved"
        print(f"Experts: {experts.hit_ratio:.1%} hits, {moved}", file=sys.stderr)


def _plain(value: Any) -> Any:
    """A result's fields, without the bulky ones that its repr leaves out too."""
    if isinstance(value, os.PathLike):
        return str(value)
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
