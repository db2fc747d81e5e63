"""Grades a response against a problem's gold answer. Its thinking never counts."""

import re
from collections.abc import Sequence

from kvlab.data.thinking import final_answer
from kvlab.problems import Problem, notation
from kvlab.problems.choice_grading import chosen_letter, plain_text
from kvlab.problems.math_grading import same_math
from kvlab.report.progress import progress_bar

_TRUTH_VALUES = {"yes": True, "true": True, "no": False, "false": False}
_NUMBER = r"-?\d[\d.,]*"
_CLAUSE_END = r"[.!](?!\d)|\n| because | since "


def is_correct(problem: Problem, response: str, already_thinking: bool = False) -> bool:
    """Returns whether a response gives the gold answer.

    `already_thinking` says that the prompt opened the thinking, as with a last <think>.
    """
    assert problem.gold is not None
    if not (answer := final_answer(response, already_thinking)):
        return False  # the model ran out of tokens before it answered
    if problem.options:
        letter = chosen_letter(answer, _boxes(answer), problem.options, problem.option_texts)
        return letter == problem.gold
    if not problem.references:
        return _gives(problem.gold, answer, problem.prompt)
    if problem.any_reference or len(problem.references) == 1:
        return any(_gives_reference(x, answer, problem) for x in problem.references)
    return _gives_every_reference(answer, problem)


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
    """Returns the content and end offset of each innermost LaTeX box in a response.

    The list is empty if the last box is never closed.
    """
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
    return [box for box in boxes if box[0].strip()]  # an empty box only quotes the instruction


def _after_hashes(text: str) -> str | None:
    """Returns the number after GSM8K's ####, which is also how Markdown starts a heading."""
    marked = re.findall(r"(?m)####[ \t]*(.*)$", text)
    is_number = marked and re.match(r"[-$\d]|\.\d|\\frac", notation.standard(marked[-1]))
    return marked[-1].rstrip(". ") if is_number else None


def _marked_answer(answer: str) -> str | None:
    """Returns the content of the last box, or else the number after ####."""
    boxes = _boxes(answer)
    return boxes[-1][0] if boxes else _after_hashes(answer)


def _after_answer_is(answer: str) -> str | None:
    """Returns the plain text after the last "answer is" or "answer:", if there is one."""
    _, *later = re.split(r"(?i)\banswers?(?: (?:is|are)\b:?|:)\s*", plain_text(answer))
    return later[-1] if later else None


def _first_clause(text: str, gold: str) -> str:
    """Returns `text` up to the end of its first sentence or line, or to "because" or "since".

    It skips as many such breaks as the gold answer contains, so that "St. Louis" stays whole.
    """
    ends = list(re.finditer(_CLAUSE_END, text))[len(re.findall(_CLAUSE_END, gold.rstrip("."))) :]
    return text[: ends[0].start()] if ends else text


def _gives(gold: str, answer: str, prompt: str) -> bool:
    """Returns whether the answer equals one gold letter, phrase, number or formula."""
    marked = _marked_answer(answer)
    if letter := re.fullmatch(r"\(?([A-Z])\)?", plain_text(gold)):
        # The question lists its options itself, or the answer is a variable.
        if (chosen := chosen_letter(answer, _boxes(answer), 0, ())) or marked is None:
            return chosen == letter[1]
    elif _is_words(gold):
        return _has_same_words(gold, answer)
    return same_math(gold, answer if marked is None else marked, marked is None, prompt)


def _gives_reference(reference: str, answer: str, problem: Problem) -> bool:
    """Returns whether the answer gives one item of a list of acceptable answers."""
    is_number, later = re.fullmatch(_NUMBER, reference), _after_answer_is(answer)
    is_plain = _is_plain(reference) and _words(reference) not in _TRUTH_VALUES
    if is_plain and problem.is_retrieval and _marked_answer(answer) is None:
        if later is None:
            return _contains(answer, reference)
        if not is_number:
            clause = _first_clause(later, reference)
            hedges = {"not", "or"}.difference(_words(reference).split())
            return _contains(clause, reference) and hedges.isdisjoint(_words(clause).split())
    if is_plain and not is_number and _has_same_words(reference, answer):
        return True
    return _gives(reference, answer, problem.prompt)


def _gives_every_reference(answer: str, problem: Problem) -> bool:
    """Returns whether the answer gives all items of a list, in any order."""
    references, marked, later = problem.references, _marked_answer(answer), _after_answer_is(answer)
    are_numbers = all(re.fullmatch(_NUMBER, x) for x in references)
    if not all(map(_is_plain, references)) or (are_numbers and not problem.is_retrieval):
        return _gives(", ".join(x.strip("$") for x in references), answer, problem.prompt)
    wanted = _words(" ; ".join(references)).split()
    if marked is None and later is None and problem.is_retrieval:
        return all(_contains(answer, x) for x in references)
    if marked is None:
        # A list may have an item on each line, after a number or a bullet.
        items = re.sub(r"(?m)\n?^(?:\d+[.)]|[-•]) ", " ", later or answer)
        marked = _first_clause(items, " ".join(references))
    given = _words(marked).split()
    return sorted(x for x in given if x != "and") == sorted(x for x in wanted if x != "and")


def _is_plain(reference: str) -> bool:
    """Returns whether a reference is words, a number or an identifier, rather than a formula."""
    if re.search(r"[\\^_=+*<>{}]|\$.*\$", notation.standard(reference, literally=True)):
        return False
    has_word = re.search(r"[^\W\d]{3}|\w{8}|[\u3040-\u9fff]", reference)
    return bool(has_word or re.fullmatch(rf"[^\W\d]+|{_NUMBER}", reference))


def _is_words(gold: str) -> bool:
    """Returns whether a gold is a word or a name, which math-verify would read as a product."""
    text = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", gold)
    if text in ("inf", "infinity"):
        return False
    is_text = re.fullmatch(r"[^\W\d_]+(?:[ '][^\W\d_]+)*\.?", text) and len(text) > 2
    is_name = re.fullmatch(r"[^\W\d][\w .,'&-]*", text) and re.search(r"[A-Z][a-z]{2}", text)
    is_words = (is_text or is_name) and notation.standard(text) == text
    return bool(is_words) or text.lower() in _TRUTH_VALUES


def _words(text: str) -> str:
    """Returns a text's words, numbers and signs in lower case, without articles or punctuation."""
    text = plain_text(notation.standard(text)).casefold()
    text = re.sub(r"(?<![\d.,])\d{1,3}(,\d{3})+(?!,?\d)", lambda x: x[0].replace(",", ""), text)
    number = r"\d+(?:[./]\d+)*(?![^\W\u3040-\u9fff])"
    words = re.findall(rf"[\u3040-\u9fff]|(?:(?<![\w-])-)?(?:{number}|\w+)|[+^]", text)
    return " ".join([x for x in words if x not in ("a", "an", "the")] or words)


def _has_same_words(gold: str, answer: str) -> bool:
    """Returns whether a response's final answer has the same words as the gold answer.

    The final answer is the content of the last box or the number after ####, or else the clause
    after "the answer is". Case, punctuation and articles are ignored.
    """
    if (marked := _marked_answer(answer)) is None:
        later = _after_answer_is(answer)
        inline = [] if later else re.findall(r"\$([^$]+)\$", answer)[-1:]
        text = later or plain_text(answer)
        clauses = [*inline, text, _first_clause(text, gold)]
    else:
        clauses = [re.sub(r"^\s*-\s+", "-", marked)]
    if (truth := _TRUTH_VALUES.get(_words(gold))) is not None:
        return _TRUTH_VALUES.get(_words(clauses[-1].partition(",")[0])) is truth
    return _words(gold).replace(" ", "") in [_words(x).replace(" ", "") for x in clauses]


def _contains(text: str, reference: str) -> bool:
    """Returns whether a text contains the reference as whole words."""
    return f" {_words(reference)} " in f" {_words(text)} "
