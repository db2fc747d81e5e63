"""Builds the texts that the results pages score, from public data.

The folder of data holds:

    sotu/*.txt         data/*.txt of github.com/stdlib-js/datasets-sotu
    math/gsm8k_*.jsonl test.jsonl and train.jsonl of github.com/openai/grade-school-math
    cpython/*.py       Lib/*.py of github.com/python/cpython at v3.11.7, unless you run that Python
"""

import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.io.records import read_rows

MODULES = ["argparse", "calendar", "configparser", "difflib", "ftplib", "inspect"]
_SOTU = "Copy data/*.txt of github.com/stdlib-js/datasets-sotu into {data}/sotu."
_GSM8K = (
    "Copy grade_school_math/data/test.jsonl of github.com/openai/grade-school-math to "
    "{data}/math/gsm8k_test.jsonl."
)
_CPYTHON = "Copy Lib/*.py of github.com/python/cpython at the tag v3.11.7 into {data}/cpython."


class Text(NamedTuple):
    documents: Callable[[Path], list[str]]  # from the folder of data
    digest: str  # of the documents that the pages were measured on
    remedy: str


def _addresses(years: Iterable[int]) -> Callable[[Path], list[str]]:
    def documents(data: Path) -> list[str]:
        paths = (x for year in years for x in sorted((data / "sotu").glob(f"{year}_*.txt")))
        return [x.read_text("utf-8") for x in paths]

    return documents


def _code(data: Path) -> list[str]:
    folder = data / "cpython" if (data / "cpython").is_dir() else Path(sysconfig.get_path("stdlib"))
    return [x.read_text("utf-8") for name in MODULES if (x := folder / f"{name}.py").is_file()]


def _maths(data: Path) -> list[str]:
    """Returns the first 150 problems, 25 to a document."""
    if not (path := data / "math" / "gsm8k_test.jsonl").is_file():
        return []
    rows = (row for _, row in read_rows(path, ("question", "answer")))
    problems = [f"Question: {x.get('question')}\nAnswer: {x.get('answer')}" for x in rows]
    return ["\n\n".join(problems[first : first + 25]) for first in range(0, 150, 25)]


TEXTS = {
    "prose.jsonl": Text(_addresses(range(1830, 1981, 30)), "f7a1ae37", _SOTU),
    "code.jsonl": Text(_code, "87f62b95", _CPYTHON),
    "maths.jsonl": Text(_maths, "dbd3dea3", _GSM8K),
    # For calibrating and training, so it shares no address with prose.jsonl.
    "speeches.jsonl": Text(_addresses(range(1961, 1973)), "2c4b1ce7", _SOTU),
    "speech.txt": Text(_addresses([1990]), "94946bf9", _SOTU),
    "addresses": Text(_addresses(range(1790, 2022)), "9c01c6ab", _SOTU),
}


def build(name: str, data: Path, folder: Path) -> None:
    """Writes one of `TEXTS` into `folder`, and refuses data that would give another text."""
    text = TEXTS[name]
    documents = text.documents(data)
    if files.digest(documents) != text.digest:
        problem = "differs from what the pages were measured on" if documents else "is missing"
        raise KvlabError(f"The source of {name} {problem}. {text.remedy.format(data=data)}")
    if name.endswith(".jsonl"):
        files.write_log(folder / name, ({"text": x} for x in documents))
    elif name.endswith(".txt"):
        files.write_text(folder / name, "".join(documents))
    else:
        for number, document in enumerate(documents):
            files.write_text(folder / name / f"{number:03}.txt", document)
