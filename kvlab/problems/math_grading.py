"""Decides whether two mathematical answers are equal, by their text or with math-verify.

A unit or a percent sign may be left out, and units are never converted.
"""

import math
import re
import threading
from typing import Any

from kvlab.errors import import_extra
from kvlab.problems import notation

_SECONDS = 5

_STRUCTURE = r"[|<>^_+/]|\d-|\\(?!text|math|mbox)[a-z]"  # anything but a number and its label
# math-verify drops a number's base, a.m. or p.m., a unit and its power, and words of scale.
_DROPPED = (
    r"\d\}?_\{?(\d+)",
    r"\d(?:\W|text|mathrm|mbox)*([ap]m|[mck]?m|[mk]?g|m?s|h)\b",
    r"(?:cm|inches|[ {]m|ft|units)\}?\^\{?(\d)",
    notation.SCALE_WORD,
)


def same_math(gold: str, given: str, is_prose: bool = False, question: str = "") -> bool:
    """Returns whether two answers are mathematically equal.

    Args:
        is_prose: Has math-verify find the answer within `given`.
        question: "5 million" equals a gold of 5 only if the question speaks of millions.
    """
    scales = re.findall(notation.SCALE_WORD, given)
    is_unit = any(word in gold or word in question.lower() for word in scales)
    ambiguous = notation.is_ambiguous(gold) or (
        notation.is_ambiguous(given) and (is_unit or not scales)
    )
    return any(
        _same(notation.standard(form, literally), notation.standard(given, literally), is_prose)
        for form in {gold, _intended_gold(gold)}
        for literally in {False, ambiguous}
    )


def _same(gold: str, given: str, is_prose: bool) -> bool:
    if _without_spaces(given) == _without_spaces(gold):
        return True
    compact = [_without_spaces(gold), _without_spaces(given)]
    if all(re.fullmatch(r"0|-?[1-9]\d*", x) for x in compact):
        return False
    if any(re.fullmatch(r"\d+( \d+)+|\d{4}-\d\d-\d\d", x) for x in compact):
        return False  # math-verify would add up the numbers of a list or a date
    if _are_different_times(gold, given, is_prose):
        return False  # math-verify would divide the hours by the minutes
    if not is_prose and "=" not in gold and _is_equation(given):
        return False  # math-verify would take its right-hand side for the answer
    if not is_prose and any(x and y and x != y for x, y in _dropped_parts(gold, given)):
        return False
    math_verify = import_extra("math_verify", "math")
    from kvlab.problems.symbolic import same_expression

    # Its time limits use signals, which only the main thread may set.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    parsed = [_parse(gold, False, seconds), _parse(given, is_prose, seconds)]
    if not all(found and not isinstance(found[0], str) for found in parsed):
        return bool(math_verify.verify(*parsed, timeout_seconds=seconds))  # compares their text
    try:
        return math_verify.utils.timeout(seconds)(same_expression)(parsed[0][0], parsed[1][0])
    except (Exception, math_verify.errors.TimeoutException):
        return False  # SymPy raises many kinds of error for an answer that has no value


def _parse(text: str, is_prose: bool, seconds: int | None) -> list[Any]:
    """Returns math-verify's parse: the SymPy expression, if there is one, then its text."""
    import math_verify

    if is_prose:
        return math_verify.parse(notation.with_math_delimiters(text), parsing_timeout=seconds)
    text = notation.without_labels(text)
    if len(re.findall(r"\d+(?:[.,]\d+)*", text)) == 1 and not re.search(_STRUCTURE, text):
        return math_verify.parse(_as_latex(text), parsing_timeout=seconds)
    # Otherwise LaTeX that does not parse would be taken for any one number in it.
    only_latex = [math_verify.LatexExtractionConfig()]
    return math_verify.parse(
        _as_latex(text), only_latex, extraction_mode="first_match", parsing_timeout=seconds
    )


def _intended_gold(gold: str) -> str:
    """Undoes a float's error, as in 0.30000000000000004, and an accountant's trailing minus."""
    gold = re.sub(r"^([\d,.]+)-$", r"-\1", gold)
    is_float = re.fullmatch(r"-?\d{1,9}\.\d+(e-\d+)?", gold) and repr(float(gold)) == gold
    return format(float(gold), f".{notation.FLOAT_DIGITS}g") if is_float else gold


def _dropped_parts(gold: str, given: str) -> list[list[list[str]]]:
    """Returns, for each kind of suffix that math-verify ignores, the last one in each answer."""
    texts = [text.lower().replace(".m", "m") for text in (gold, given)]
    return [[re.findall(pattern, text)[-1:] for text in texts] for pattern in _DROPPED]


def _are_different_times(gold: str, given: str, is_prose: bool) -> bool:
    """Returns whether the answers differ and one is a time: 3:30 is, and the ratio 1:10 is not."""
    clock = r"(?<![\d:.])(\d{1,2}) ?: ?([0-5]\d)(?![\d:])"
    found = [[(int(h), int(m)) for h, m in re.findall(clock, x)[-1:]] for x in (gold, given)]
    is_time = any(math.gcd(h, m) > 1 or m < 10 for side in found for h, m in side)
    return is_time and found[0] != found[1] and (bool(found[0]) or not is_prose)


def _is_equation(text: str) -> bool:
    """Returns whether a text relates variables, as x^2 + y^2 = 1 does and x = 1 does not."""
    left = re.sub(r"\\text\{[^}]*\}|\\[a-z]+", "", text.partition("=")[0]) if "=" in text else ""
    return len(set(re.findall("[a-z]", left))) > 1 and bool(re.search(r"[-+]", left))


def _without_spaces(text: str) -> str:
    return re.sub(r"\$|(?<!\d)\s|\s(?!\d)", "", text)  # "1 2" is not 12


def _as_latex(text: str) -> str:
    text = " ".join(text.split())  # math-verify's inline math ends at a line break
    return text if re.search(r"(?<!\\)\$.*(?<!\\)\$", text) else f"${text.removeprefix('$')}$"
