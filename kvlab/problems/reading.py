"""Reads problems, and responses to them, from the files of common benchmarks."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvlab.data import sums
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.io.records import field_name, has_semicolons, is_delimited, read_field, read_rows
from kvlab.problems import Problem
from kvlab.problems.layouts import BY_NAMES, Layout, ProblemRow, check_text
from kvlab.problems.options import LABEL, TEXT, resolve_keys


class ProblemSet(NamedTuple):
    """The problems that one `--data` flag names."""

    source: str | Path
    problems: list[Problem]  # up to the limit
    total: int
    digest: str  # of all its problems, so that a larger limit resumes the same run


def sources_in(data: str | Path | Sequence[str | Path]) -> list[str | Path]:
    """Returns the argument `data` as a list of files, and refuses any other value."""
    sources = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    if not sources or not all(isinstance(x, str | Path) for x in sources):
        raise KvlabError(f"Give --data at least one file of problems, not {data!r:.60}.")
    return sources


def read_sets(
    data: str | Path | Sequence[str | Path],
    split: str,
    limit: int | None,
    seed: int,
    instruction: str | None,
    layout: Layout = BY_NAMES,
    whole: bool = True,
) -> list[ProblemSet]:
    """Reads each file up to `limit`. With `whole`, the later rows are checked and counted too."""
    check_text("instruction", instruction)
    sets = []
    for source in sources_in(data):
        every = read_problems(source, split, None if whole else limit, seed, instruction, layout)
        _require_gold(source, every[:limit])
        sets.append(ProblemSet(source, every[:limit], len(every), files.digest(repr(every))))
    return sets


def read_problems(
    data: str | Path,
    split: str,
    limit: int | None,
    seed: int,
    instruction: str | None,
    layout: Layout = BY_NAMES,
) -> list[Problem]:
    """Reads up to `limit` problems from a file or from a generated task.

    `split` applies to a generated task. `seed` shuffles options that list the right one first.
    """
    if data in sums.NAMES:
        pairs = itertools.islice(sums.problems(split, str(data)), limit)
        return [Problem(question + (instruction or ""), answer) for question, answer in pairs]
    stream = _rows(data, seed, layout)
    rows = seen = list(itertools.islice(stream, limit))
    if any(row.key and not row.key.is_clearly(LABEL) for _, row in rows):
        seen = [*rows, *stream]  # so that `limit` does not change how an index is read
    letters = _gold_letters(seen)
    blank = [place for place, row in rows if row.has_blank_context]
    if blank and any(row.has_context for _, row in rows):  # as a spreadsheet's merged cells leave
        raise KvlabError(
            f"{blank[0]}: the context is blank, unlike that of other rows. Fill it in, or if it "
            "needs none, name the fields, as in --prompt-template '{context}\\n\\n{question}'."
        )
    problems = [row.problem(letters.get(place, row.gold), instruction) for place, row in rows]
    _require_gold(data, problems)
    return problems


def read_responses(
    path: str | Path, sets: Sequence[ProblemSet], limit: int | None, encoding: str
) -> list[list[str]]:
    """Splits one file of responses between the sets. It may include the rows past `limit`."""
    path, taken = files.local_path(path, "--responses"), [len(x.problems) for x in sets]
    responses = list(read_field(path, "response", "Put each answer under that name.", encoding))
    responses = responses[: limit if len(sets) == 1 else None]
    for counts in (taken, [x.total for x in sets]):
        if len(responses) == sum(counts):
            starts = itertools.accumulate(counts, initial=0)
            return [responses[start : start + n] for start, n in zip(starts, taken, strict=False)]
    raise KvlabError(
        f"{path} has {len(responses)} responses for {' + '.join(map(str, taken))} problems. Give "
        "one for each row of each --data file, in order, or use --limit."
    )


def _rows(data: str | Path, seed: int, layout: Layout) -> Iterator[tuple[str, ProblemRow]]:
    """Yields each row after its place in the file, for error messages."""
    path, header = files.local_path(data, "--data"), layout.header_fields()
    semicolons = has_semicolons(path, header, layout.encoding)
    for index, (place, fields) in enumerate(read_rows(path, header, layout.encoding)):
        try:
            row = ProblemRow(fields, random.Random(f"{seed} {index}"), layout)
            if is_delimited(path) and not row.options:
                answer = fields.get(field_name(layout.answer_field or "answer"), row.gold)
                _check_number(str(answer).strip(), semicolons)
        except KvlabError as error:
            raise KvlabError(f"{data}, {place}: {error}") from None
        yield f"{data}, {place}", row


def _gold_letters(rows: Sequence[tuple[str, ProblemRow]]) -> dict[str, str]:
    """Returns the gold letter of each multiple-choice row, by its place.

    An answer that names no option is refused if other rows name theirs by letter or index.
    """
    keys = {place: row.key for place, row in rows if row.key}
    with_keys = {key.fields[1] for key in keys.values() if TEXT not in key.readings}
    for place, row in rows:
        if row.rejected_options and row.rejected_options[0] in with_keys:
            raise KvlabError(f"{place}: {row.rejected_options[1]}")
    return resolve_keys(keys)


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
