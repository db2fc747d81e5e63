"""Decides whether two mathematical answers are equal.

math-verify parses them and compares their structure. It rounds to six decimal places, and so finds
all small numbers equal. Their values are therefore compared here, exactly.
"""

import math
import re
import threading
from typing import Any, NamedTuple

from kvlab.errors import import_extra
from kvlab.problems import notation

_SECONDS = 5
_DIGITS = 60  # to which irrational values are computed
# A decimal may stand for a fraction or an irrational number that it rounds within these errors.
_ABSOLUTE_ERROR, _RELATIVE_ERROR, _LEAST_DIGITS = 5e-7, 5e-5, 4
_FLOAT_DIGITS = 15  # that a 64-bit float holds

_STRUCTURE = r"[|<>^_+/]|\d-|\\(?!text|math|mbox)[a-z]"  # anything but a number and its label
# math-verify drops a number's base, a.m. or p.m., a unit and its power, and words of scale.
_DROPPED = (
    r"\d\}?_\{?(\d+)",
    r"\d(?:\W|text|mathrm|mbox)*([ap]m|[mck]?m|[mk]?g|m?s|h)\b",
    r"(?:cm|inches|[ {]m|ft|units)\}?\^\{?(\d)",
    notation.SCALE_WORD,
)


class _Value(NamedTuple):
    number: Any
    is_decimal: bool  # whether the answer wrote it with a decimal point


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
    # Its time limits use signals, which only the main thread may set.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    parsed = [_parse(gold, False, seconds), _parse(given, is_prose, seconds)]
    if not all(found and not isinstance(found[0], str) for found in parsed):
        return bool(math_verify.verify(*parsed, timeout_seconds=seconds))  # compares their text
    try:
        return math_verify.utils.timeout(seconds)(_same_parsed)(parsed[0][0], parsed[1][0])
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


def _same_parsed(gold: Any, given: Any) -> bool:
    import sympy
    from math_verify.grader import sympy_expr_eq

    def equal(a: Any, b: Any, digits: int = _FLOAT_DIGITS) -> bool:
        return bool(sympy_expr_eq(a, b, float_rounding=6, numeric_precision=digits))

    percent = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
    if gold.has(percent) != given.has(percent):  # 9% answers a gold of 9, and one of 0.09
        bare = [x.xreplace({percent: sympy.S.One}) if x.has(percent) else x for x in (gold, given)]
        if _same_parsed(*bare):
            return True
    parts = _parts(gold), _parts(given)
    symbols = [set().union(*(x.free_symbols for x in side)) for side in parts]
    point = {x: sympy.Rational(7 + 4 * n, 13) for n, x in enumerate(sorted(symbols[0], key=str))}
    values = [[_value(x, point) for x in side] for side in parts]
    comparable = symbols[0] == symbols[1] and len(parts[0]) == len(parts[1]) > 0
    if not comparable or not all(x.number.is_number for side in values for x in side):
        return equal(_exact(gold), _exact(given), digits=400)
    if not isinstance(gold, sympy.Tuple | sympy.Interval | sympy.MatrixBase):
        values = [sorted(side, key=lambda x: x.number.n(_DIGITS).as_real_imag()) for side in values]
    if not all(map(_same_value, *values)):
        return False
    is_scalar = not symbols[0] and all(isinstance(x, sympy.Expr) for x in (gold, given))
    if is_scalar and not (gold.is_Matrix or given.is_Matrix):
        return True
    return equal(gold, given) or equal(_exact(gold), _exact(given))


def _parts(answer: Any) -> list[Any]:
    """Lists the scalars in a tuple, set, interval or matrix, or that a variable is compared to."""
    import sympy

    if isinstance(answer, sympy.MatrixBase):
        return list(answer)
    if isinstance(answer, sympy.Rel):
        if answer.lhs.is_Symbol or (isinstance(answer, sympy.Eq) and answer.lhs.is_number):
            return _parts(answer.rhs)
        return _parts(answer.lhs) if answer.rhs.is_Symbol else []
    written = getattr(answer, "_unsorted_args", answer.args)  # the parser keeps their order there
    if isinstance(answer, sympy.And) and all(isinstance(x, sympy.Eq) for x in answer.args):
        return _parts(written[-1].rhs)  # x = 1 + 2 = 3
    if isinstance(answer, sympy.Expr):
        return [] if answer.is_infinite else [answer]
    return [part for argument in written for part in _parts(argument)]


def _exact(answer: Any) -> Any:
    """Replaces an expression's floats with the rationals that their digits spell."""
    import sympy

    return answer.xreplace({x: sympy.Rational(str(x)) for x in answer.atoms(sympy.Float)})


def _value(scalar: Any, point: dict[Any, Any]) -> _Value:
    import sympy

    return _Value(_exact(scalar).doit().subs(point), scalar.has(sympy.Float))


def _same_value(gold: _Value, given: _Value) -> bool:
    if gold.number == given.number:
        return True
    difference = gold.number - given.number
    error, size = abs(difference.n(_DIGITS)), abs(gold.number.n(_DIGITS))
    if not difference.is_Rational and error <= (size or 1) / 10 ** (_DIGITS - 10):
        return difference.equals(0) is not False  # None where SymPy finds no digit but no proof
    if error > _ABSOLUTE_ERROR or error > size * _RELATIVE_ERROR:
        return False
    if given.is_decimal and gold.is_decimal:  # only a stored float stands for a longer number
        return _significant_digits(gold.number) >= _FLOAT_DIGITS - 1 and _rounds(given, error)
    return _rounds(given, error) or _rounds(gold, error)


def _rounds(value: _Value, error: Any) -> bool:
    """Returns whether a value is a long decimal whose error lies past its last digit."""
    if not value.is_decimal:
        return False
    if not value.number.is_Rational:
        return True  # 0.333333 * pi has no last digit
    is_long = _significant_digits(value.number) >= _LEAST_DIGITS
    return is_long and bool(error * 10 ** _decimal_places(value.number) < 1 - 1e-9)


def _decimal_places(decimal: Any) -> int:
    import sympy

    return max(sympy.multiplicity(factor, decimal.q) for factor in (2, 5))


def _significant_digits(decimal: Any) -> int:
    return (
        len(str(abs(int(decimal * 10 ** _decimal_places(decimal))))) if decimal.is_Rational else 0
    )


def _intended_gold(gold: str) -> str:
    """Undoes a float's error, as in 0.30000000000000004, and an accountant's trailing minus."""
    gold = re.sub(r"^([\d,.]+)-$", r"-\1", gold)
    is_float = re.fullmatch(r"-?\d{1,9}\.\d+(e-\d+)?", gold) and repr(float(gold)) == gold
    return format(float(gold), f".{_FLOAT_DIGITS}g") if is_float else gold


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
