"""Reads reasoning problems and given responses from the files of common benchmarks."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvlab.data import sums
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.io.records import field_name, has_semicolons, is_delimited, read_field, read_rows
from kvlab.problems.layouts import BY_NAMES, Layout, Row, read_row
from kvlab.problems.options import resolve_keys

INSTRUCTION = "\nReason step by step, and put your final answer within \\boxed{}."

Data = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Problem:
    """A prompt and its gold answer.

    Run folders store a digest of the repr, so new fields must stay out of it.
    """

    prompt: str
    gold: str | None  # None where the file has no answer
    options: int = 0  # how many, if the answer is an option's letter
    option_texts: Sequence[str] = field(default=(), repr=False, compare=False)
    references: Sequence[str] = field(default=(), repr=False, compare=False)  # a gold's items
    any_reference: bool = field(default=False, repr=False, compare=False)  # one reference suffices
    answer_prefix: str = field(default="", repr=False, compare=False)  # the end of `prompt`
    # In RULER and LongBench, a response without a stated answer need only contain the references.
    is_retrieval: bool = field(default=False, repr=False, compare=False)
    solution: str = field(default="", repr=False, compare=False)  # the file's own worked one


class ProblemSet(NamedTuple):
    """The problems that one `--data` flag names."""

    source: str | Path
    problems: list[Problem]  # up to the limit
    total: int
    digest: str  # of all its problems, so that a larger limit resumes the same run


def read_sets(
    data: Data,
    split: str,
    limit: int | None,
    seed: int,
    instruction: str | None,
    layout: Layout = BY_NAMES,
) -> list[ProblemSet]:
    """Reads and checks every file whole. `limit` applies to each."""
    sets = []
    for source in [data] if isinstance(data, str | Path) else data:
        whole = read_problems(source, split, None, seed, instruction, layout)
        _require_gold(source, whole[:limit])
        sets.append(ProblemSet(source, whole[:limit], len(whole), files.digest(repr(whole))))
    if not sets:
        raise KvlabError("Give --data at least one file of problems.")
    return sets


def read_problems(
    data: str | Path,
    split: str,
    limit: int | None,
    seed: int,
    instruction: str | None,
    layout: Layout = BY_NAMES,
) -> list[Problem]:
    """Reads up to `limit` problems from a file or from the generated task.

    `split` applies to the generated task. `seed` shuffles options that list the right one first.
    """
    if data in sums.NAMES:
        pairs = itertools.islice(sums.problems(split, str(data)), limit)
        return [Problem(question + (instruction or ""), answer) for question, answer in pairs]
    stream = _rows(data, seed, layout)
    rows = seen = list(itertools.islice(stream, limit))
    if any(row.key and not row.key.is_label() for _, row in rows):
        seen = [*rows, *stream]  # so that `limit` does not change how an index is read
    _check_misfits(seen)
    letters = resolve_keys({place: row.key for place, row in seen if row.key})
    problems = [_problem(row, letters.get(place, row.gold), instruction) for place, row in rows]
    _check_contexts(rows)
    _require_gold(data, problems)
    return problems


def read_responses(
    path: str | Path, problems: int, limit: int | None, encoding: str = "utf-8"
) -> list[str]:
    """Reads a file of responses, which must have one for each problem."""
    responses = _responses(path, encoding)[:limit]
    if len(responses) != problems:
        raise KvlabError(
            f"{path} has {len(responses)} responses for {problems} problems. Give one for each "
            "row, in order, or use --limit."
        )
    return responses


def responses_by_set(
    path: str | Path, sets: Sequence[ProblemSet], limit: int | None, encoding: str
) -> list[list[str]]:
    """Splits one file of responses between the sets. It may include the rows past `limit`."""
    if len(sets) == 1:
        return [read_responses(path, len(sets[0].problems), limit, encoding)]
    responses, taken = _responses(path, encoding), [len(x.problems) for x in sets]
    for counts in (taken, [x.total for x in sets]):
        if len(responses) == sum(counts):
            starts = itertools.accumulate(counts, initial=0)
            return [responses[start : start + n] for start, n in zip(starts, taken, strict=False)]
    raise KvlabError(
        f"{path} has {len(responses)} responses for {' + '.join(map(str, taken))} problems. Give "
        "one for each row of each --data file, in order."
    )


def _responses(path: str | Path, encoding: str) -> list[str]:
    path = files.local_path(path, "--responses")
    return list(read_field(path, "response", "Put each answer under that name.", encoding=encoding))


def _rows(data: str | Path, seed: int, layout: Layout) -> Iterator[tuple[str, Row]]:
    path = files.local_path(data, "--data")
    header = layout.header_fields()
    rows = read_rows(path, header, layout.encoding)
    semicolons = has_semicolons(path, header, layout.encoding)
    for index, (place, fields) in enumerate(rows):
        try:
            row = read_row(fields, random.Random(f"{seed} {index}"), layout)
            if is_delimited(path) and not row.options:
                answer = fields.get(field_name(layout.answer_field or "answer"), row.gold)
                _check_number(str(answer).strip(), semicolons)
        except KvlabError as error:
            raise KvlabError(f"{data}, {place}: {error}") from None
        yield f"{data}, {place}", row


def _problem(row: Row, gold: str | None, instruction: str | None) -> Problem:
    if instruction is None:  # an answer prefix leaves no room for reasoning or a box
        instruction = "" if row.answer_prefix else INSTRUCTION
    prompt = row.text + instruction + (f"\n{row.answer_prefix}" if row.answer_prefix else "")
    return Problem(
        prompt,
        gold,
        len(row.options),
        row.options,
        row.references,
        row.any_reference,
        row.answer_prefix,
        bool(row.references and (row.has_context or row.answer_prefix)),
        row.solution,
    )


def _check_misfits(rows: Sequence[tuple[str, Row]]) -> None:
    """Refuses an answer that names no option, if other rows name theirs by letter or index."""
    keyed = {row.key.layout[1] for _, row in rows if row.key and not row.key.may_be_text()}
    for place, row in rows:
        if row.misfit and row.misfit[0] in keyed:
            raise KvlabError(f"{place}: {row.misfit[1]}")


def _check_contexts(rows: Sequence[tuple[str, Row]]) -> None:
    """Refuses a blank context among filled ones, which a spreadsheet's merged cells leave."""
    blank = [place for place, row in rows if row.has_blank_context]
    if blank and any(row.has_context for _, row in rows):
        raise KvlabError(
            f"{blank[0]}: the context is blank, unlike that of other rows. Fill it in, or if it "
            "needs none, name the fields, as in --prompt-template '{context}\\n\\n{question}'."
        )


def _require_gold(data: str | Path, problems: Sequence[Problem]) -> None:
    if not any(problem.gold for problem in problems):
        raise KvlabError(
            f"{data} has no problem with an answer in its {len(problems)} rows read. Fill in a "
            "field named `answer`, or name theirs with --answer-field."
        )


def _check_number(answer: str, semicolons: bool) -> None:
    """Refuses a number that a spreadsheet's format makes ambiguous."""
    if re.fullmatch(r"\(\$?(\d+(\.\d+)?|\d{1,3}(,\d{3})+\.\d+)\)|\d[\d.,]*-", answer):
        raise KvlabError(
            f"the answer {answer!r} may be a negative number in accounting format. Write it with "
            "a minus sign in front, or between dollar signs if it is meant as it stands."
        )
    continental = r"-?(\d+(\s\d{3})*,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)([eE][-+]?\d+|\s?%)?"
    if semicolons and re.fullmatch(continental, answer):
        raise KvlabError(
            f"in a file with semicolons, the answer {answer!r} may have a decimal comma or a "
            "thousands point. Save it with commas between the fields, and a decimal point."
        )
