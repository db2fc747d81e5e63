"""Invented rows, written to a file and read back as problems."""

import csv
import json

import pyarrow
import pyarrow.parquet

from kvlab.problems.layouts import Layout
from kvlab.problems.reading import read_problems

SHEDS = ["north", "south", "east", "west"]
CONTEXT, WHICH = "The ladder is in the east shed.", "Which shed holds the ladder?"
LISTED = f"{WHICH}\nA. north\nB. south\nC. east\nD. west"


def read(path, rows, seed=0, **layout):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(
            json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return read_problems(path, "test", None, seed, "", Layout(**layout))


def columns(form, suffixes="ABCD"):
    return {form.format(suffix): text for suffix, text in zip(suffixes, SHEDS, strict=True)}
