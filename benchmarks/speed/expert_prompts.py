"""Makes translation and summarisation prompts from WMT16 and XSUM files, or from any prose."""

import itertools
import random
import re
from pathlib import Path

from kvlab.configs.sections import DataConfig
from kvlab.data.sources import find_source
from kvlab.errors import KvlabError
from kvlab.io.records import holds_records, read_rows

INSTRUCTIONS = {"translation": "Translate into German: ", "summarisation": "Summarise: "}
_WORDS = {"translation": 25, "summarisation": 100}  # in a prompt that is cut from prose


def prompts(task: str, data: str, count: int) -> list[str]:
    """Returns `count` prompts for the task, each from a different row or document of `data`."""
    if holds_records(Path(data)):
        texts = [
            _text_of(data, *row)
            for row in itertools.islice(
                read_rows(Path(data), ("document", "translation", "en")), count
            )
        ]
    else:
        documents = ["".join(x) for x in find_source(data, DataConfig()).documents()]
        random.Random(0).shuffle(documents)
        texts = [_passage(x, task) for x in documents[:count]]
    if len(texts) < count:
        raise KvlabError(f"{data} has {len(texts)} documents or rows. Give at least {count}.")
    return [INSTRUCTIONS[task] + text for text in texts]


def _text_of(data: str, place: str, row: dict) -> str:
    pair = row.get("translation", row)
    if not isinstance(
        text := row.get("document") or (isinstance(pair, dict) and pair.get("en")), str
    ):
        raise KvlabError(f"{data}, {place}: expected WMT16's translation.en or XSUM's document.")
    return text


def _passage(document: str, task: str) -> str:
    sentences = re.split(r"(?<=[.?!])\s+", document)
    start = len(sentences) // (2 if task == "translation" else 3)
    return " ".join(" ".join(sentences[start:]).split()[: _WORDS[task]])
