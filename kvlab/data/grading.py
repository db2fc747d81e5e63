"""Whether a response gives a problem's answer. Only what follows the thinking counts."""

import re
from collections.abc import Sequence

from kvlab.data import notation
from kvlab.data.choice_grading import chosen_letter, plain_text
from kvlab.data.math_grading import same_math
from kvlab.data.problems import Problem
from kvlab.report.progress import progress_bar

START_OF_THINKING, END_OF_THINKING = "<think>", "</think>"
_TRUTH_VALUES = {"yes": True, "true": True, "no": False, "false": False}


def is_correct(problem: Problem, response: str, already_thinking: bool = False) -> bool:
    """`already_thinking` says that the chat template opened the thinking."""
    assert problem.gold is not None
    _, ended, answer = response.rpartition(END_OF_THINKING)
    if START_OF_THINKING in answer or (already_thinking and not ended):
        return False  # it ran out of tokens before it answered
    boxes = _boxes(answer)
    stated = boxes[-1][0] if boxes else _after_hashes(answer)
    if problem.options:
        return chosen_letter(answer, boxes, problem.options, problem.option_texts) == problem.gold
    if problem.references:
        needed = any if problem.any_reference else all
        alone = problem.any_reference or len(problem.references) == 1
        return needed(_mentions(x, answer, stated, alone) for x in problem.references)
    if letter := re.fullmatch(r"\(?([A-Z])\)?", plain_text(problem.gold)):
        # The question lists its options itself, or the answer is a variable.
        if (chosen := chosen_letter(answer, boxes, 0, ())) or stated is None:
            return chosen == letter[1]
    elif _is_words(problem.gold):
        return _says(problem.gold, answer, stated)
    return same_math(problem.gold, answer if stated is None else stated, stated is None)


def grade_responses(
    problems: Sequence[Problem], responses: Sequence[str], progress: bool
) -> dict[int, bool]:
    """Returns whether each response is right, by the index of each problem with a gold answer."""
    verdicts = {}
    with progress_bar("Grading", len(problems), progress) as show:
        for index, (problem, response) in enumerate(zip(problems, responses, strict=True)):
            if problem.gold is not None:
                verdicts[index] = is_correct(problem, response)
            show(index + 1)
    return verdicts


def _boxes(text: str) -> list[tuple[str, int]]:
    """Returns each innermost box's content and end, or none if the last box is never closed."""
    boxes = []
    starts = list(re.finditer(r"\\(?:boxed|fbox) ?\{", text))
    ends = [*(start.start() for start in starts[1:]), len(text)]
    for start, end in zip(starts, ends, strict=False):
        depth, inside = 1, text[start.end() : end]
        for brace in re.finditer(r"\\.|[{}]", inside):
            if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
                boxes.append((inside[: brace.start()], start.end() + brace.end()))
                break
        if depth and end == len(text):
            return []
    return boxes


def _after_hashes(text: str) -> str | None:
    """Returns the number after GSM8K's ####, which is also how Markdown starts a heading."""
    marked = re.findall(r"(?m)####[ \t]*(.*)$", text)
    is_number = marked and re.match(r"[-$\d]|\.\d|\\frac", notation.standard(marked[-1]))
    return marked[-1].rstrip(". ") if is_number else None


def _is_words(gold: str) -> bool:
    """math-verify would read words as products of letters, and so accept their anagrams."""
    text = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", gold)
    if text in ("inf", "infinity"):
        return False
    is_text = re.fullmatch(r"[^\W\d_]+(?:[ '][^\W\d_]+)*\.?", text) and len(text) > 2
    return bool(is_text and notation.standard(text) == text) or text.lower() in _TRUTH_VALUES


def _words(text: str) -> str:
    text = plain_text(notation.standard(text)).casefold()
    text = re.sub(r"(?<![\d.,])\d{1,3}(,\d{3})+(?!,?\d)", lambda x: x[0].replace(",", ""), text)
    words = re.findall(
        r"(?:(?<!\w)-)?\d+(?:[./]\d+)*(?![^\W\u3040-\u9fff])|[\u3040-\u9fff]|\w+", text
    )
    return " ".join([x for x in words if x not in ("a", "an", "the")] or words)


def _says(gold: str, answer: str, stated: str | None) -> bool:
    """Whether the box, or the clause that gives the answer, is these words and no others."""
    if stated is None:
        clause = re.split(r"(?i)\banswer(?: is:?|:)\s*", plain_text(answer))[-1]
        inline = re.findall(r"\$([^$]+)\$", answer)[-1:]
        clauses = [*inline, clause, re.split(r"[.!\n]| because | since ", clause)[0]]
    else:
        clauses = [stated]
    if (truth := _TRUTH_VALUES.get(_words(gold))) is not None:
        return _TRUTH_VALUES.get(_words(clauses[-1].partition(",")[0])) is truth
    return _words(gold).replace(" ", "") in [_words(x).replace(" ", "") for x in clauses]


def _mentions(reference: str, answer: str, stated: str | None, alone: bool) -> bool:
    """Whether the answer has the reference as whole words. `alone` says that it needs no other."""
    wanted, found = _words(reference), _words(answer if stated is None else stated)
    if wanted in _TRUTH_VALUES:
        return _says(reference, answer, stated)
    if stated is not None and alone:
        if re.fullmatch(r"-?[\d.,]+", reference):
            return same_math(reference, stated)
        if " or " in found and " or " not in wanted:
            return False
    return f" {wanted} " in f" {found} " if wanted else reference in (stated or answer)
