"""Whether a response gives a problem's answer. Only what follows the thinking counts."""

import re
import threading

from kvlab.data.problems import Problem
from kvlab.errors import import_extra

START_OF_THINKING, END_OF_THINKING = "<think>", "</think>"


def is_correct(problem: Problem, response: str, already_thinking: bool = False) -> bool:
    """`already_thinking` says that the chat template opened the thinking."""
    assert problem.gold is not None
    _, ended, answer = response.rpartition(END_OF_THINKING)
    if START_OF_THINKING in answer or (already_thinking and not ended):
        return False  # it ran out of tokens before it answered
    stated = _last_boxed(answer)
    if stated is None and (marked := re.findall(r"(?m)####[ \t]*(.*)$", answer)):
        stated = (
            marked[-1].rstrip(". ") if re.match(r"[-$\d]", marked[-1]) else None
        )  # not a heading
    if problem.options:
        return _letter(answer if stated is None else stated) == problem.gold
    if _squeezed(answer if stated is None else stated) == _squeezed(problem.gold):
        return True
    if stated and "=" not in problem.gold and _is_equation(stated):
        return False  # math-verify would take its right-hand side for the answer
    math_verify = import_extra("math_verify", "math")
    # Its time limits use signals, which only the main thread may set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    gold = math_verify.parse(_as_latex(problem.gold), parsing_timeout=seconds)
    given = answer if stated is None else _as_latex(stated)
    found = math_verify.parse(given, parsing_timeout=seconds)
    return bool(math_verify.verify(gold, found, timeout_seconds=seconds))


def _last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest) if found else ():
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return rest[: brace.start()]
    return None


def _letter(text: str) -> str | None:
    plain = re.sub(r"\\[a-z]+|[*${}]", "", text).strip()
    if alone := re.fullmatch(r"\(?([A-Z])(?:[.):](?:\s.*)?)?", plain):
        return alone[1]
    stated = re.findall(r"(?i:answer(?: is)?):?\s*\(?([A-Z])\b(?! [a-z])", plain)
    return stated[-1] if stated else None


def _is_equation(text: str) -> bool:
    """Such as x^2 + y^2 = 1, but not x = 1 or 3 * 6 = 18."""
    left = re.sub(r"\\text\{[^}]*\}|\\[a-z]+", "", text.partition("=")[0]) if "=" in text else ""
    return len(set(re.findall("[a-z]", left))) > 1 and bool(re.search(r"[-+]", left))


def _squeezed(text: str) -> str:
    return re.sub(r"[\s$]", "", text)


def _as_latex(text: str) -> str:
    return text if re.search(r"(?<!\\)\$.*(?<!\\)\$", text) else f"${text.removeprefix('$')}$"
