"""Reasoning problems, from the usual benchmarks' files as people have them."""

import itertools
import json
import random
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvlab.data import sums
from kvlab.errors import KvlabError
from kvlab.records import has_semicolons, read_field, read_rows

INSTRUCTION = "\nReason step by step, and put your final answer within \\boxed{}."
_FIELDS = ("problem", "question", "answer", "correct_answer", "options")


@dataclass(frozen=True)
class Problem:
    prompt: str
    gold: str | None  # None where the file has no answer
    options: int = 0  # how many, if the answer is an option's letter


def read_problems(
    data: str | Path, split: str, limit: int | None, seed: int, instruction: str | None
) -> list[Problem]:
    """`split` is for the generated task. `seed` shuffles the options where the first is right."""
    if data == sums.NAME:
        pairs = itertools.islice(sums.problems(split), limit)
        return [Problem(question + (instruction or ""), answer) for question, answer in pairs]
    problems = []
    path = Path(data).expanduser()
    rows, semicolons = read_rows(path, _FIELDS), has_semicolons(path, _FIELDS)
    for index, (place, fields) in enumerate(itertools.islice(rows, limit)):
        try:
            _check_number(_text(fields.get("answer")), semicolons)
            question, gold, options = _parse(fields, random.Random(f"{seed} {index}"))
        except KvlabError as error:
            raise KvlabError(f"{data}, {place}: {error}") from None
        listed = "".join(
            f"\n{x}. {y}" for x, y in zip(string.ascii_uppercase, options, strict=False)
        )
        ending = INSTRUCTION if instruction is None else instruction
        problems.append(Problem(question + listed + ending, gold, len(options)))
    if not any(problem.gold for problem in problems):
        raise KvlabError(f"{data} has no problem with an answer. Give it an `answer` field.")
    return problems


def read_responses(path: Path, problems: int, limit: int | None) -> list[str]:
    responses = list(read_field(path, "response", "Put each answer under that name."))[:limit]
    if len(responses) != problems:
        raise KvlabError(
            f"{path} has {len(responses)} responses for {problems} problems. Give one for each "
            "row, in order, or use --limit."
        )
    return responses


def _parse(
    fields: Mapping[str, Any], shuffler: random.Random
) -> tuple[str, str | None, Sequence[str]]:
    question = fields.get("problem") or fields.get("question")
    if not isinstance(question, str) or not question.strip():
        raise KvlabError(
            f"no `problem` or `question` text among {list(fields)}. Add or rename one."
        )
    if re.fullmatch(r"(?i)\s*(grand )?(total|sum):?\s*", question):
        raise KvlabError("this is a spreadsheet's total, and no problem. Delete the row.")
    if "correct_answer" in fields:  # GPQA
        names = ["correct_answer", *(f"incorrect_answer_{n}" for n in (1, 2, 3))]
        if not all(texts := [_text(fields.get(name)) for name in names]):
            raise KvlabError(
                "expected a Correct Answer and Incorrect Answers 1 to 3. Complete them."
            )
        order = shuffler.sample(range(4), 4)
        return question.strip(), "ABCD"[order.index(0)], [texts[n] for n in order]
    answer = _text(fields.get("answer"))
    if fields.get("options") in (None, ""):
        return question.strip(), _plain(answer.rpartition("####")[2].strip()) or None, ()
    options = _options(fields["options"])  # MMLU-Pro
    if answer and answer.upper() not in set(string.ascii_uppercase[: len(options)]):
        raise KvlabError(
            f"the answer {answer!r} is not the letter of one of the {len(options)} options."
        )
    return question.strip(), answer.upper() or None, options


def _check_number(answer: str, semicolons: bool) -> None:
    continental = r"-?(\d+,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)"
    if semicolons and re.fullmatch(continental, answer):
        raise KvlabError(
            f"in a file with semicolons, the answer {answer!r} may have a decimal comma or a "
            "thousands point. Save it with commas between the fields, and a decimal point."
        )


def _options(stored: Any) -> list[str]:
    try:
        options = json.loads(stored) if isinstance(stored, str) else stored
    except json.JSONDecodeError:
        options = None
    if not isinstance(options, list):
        raise KvlabError('`options` must be a list, such as ["one", "two"].')
    while options and options[-1] == "N/A":  # some copies pad to ten
        options = options[:-1]
    return [_text(option) for option in options]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return "" if value is None or value != value else str(value).strip()


def _plain(answer: str) -> str:
    """1,080 and 025 and 70.0 as they are usually written."""
    if re.fullmatch(r"-?[1-9]\d{0,2}([,\s]\d{3})+", answer):
        return re.sub(r"[,\s]", "", answer)
    return str(int(whole[1])) if (whole := re.fullmatch(r"(-?\d+)(\.0*)?", answer)) else answer
