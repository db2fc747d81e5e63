"""Prints a command's result as JSON or as a table."""

import dataclasses
import json
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def print_json(result: Any) -> None:
    print(json.dumps(result, default=_to_json, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from kvlab.cli.table import table_lines

    width = shutil.get_terminal_size().columns  # 80 in a pipe
    print(*table_lines(headings, list(rows), width), "", sep="\n")


def print_traffic(experts: Any) -> None:
    """Prints the expert cache's hit ratio and bytes transferred, if experts were offloaded."""
    if experts is not None:
        moved = f"{experts.bytes_moved:,} bytes moved"
        print(f"Experts: {experts.hit_ratio:.1%} hits, {moved}", file=sys.stderr)


def _to_json(value: Any) -> Any:
    """Converts a path to text, and a dataclass to a dict without its bulky `repr=False` fields."""
    if isinstance(value, os.PathLike):
        return str(value)
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
