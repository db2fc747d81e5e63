"""Compares two parsed mathematical answers. Importing it needs the `math` extra.

math-verify compares their structure, but rounds to six decimal places, and so finds all small
numbers equal. Their values are therefore compared here, exactly.
"""

from typing import Any, NamedTuple

import sympy
from math_verify.grader import sympy_expr_eq

from kvlab.problems.notation import FLOAT_DIGITS

_DIGITS = 60  # to which irrational values are computed
# A decimal may stand for a fraction or an irrational number that it rounds within these errors.
_ABSOLUTE_ERROR, _RELATIVE_ERROR, _LEAST_DIGITS = 5e-7, 5e-5, 4


class _Value(NamedTuple):
    number: Any
    is_decimal: bool  # whether the answer wrote it with a decimal point


def same_expression(gold: Any, given: Any) -> bool:
    """Returns whether two of math-verify's parses have the same structure and values."""

    def equal(a: Any, b: Any, digits: int = FLOAT_DIGITS) -> bool:
        return bool(sympy_expr_eq(a, b, float_rounding=6, numeric_precision=digits))

    percent = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
    if gold.has(percent) != given.has(percent):  # 9% answers a gold of 9, and one of 0.09
        bare = [x.xreplace({percent: sympy.S.One}) if x.has(percent) else x for x in (gold, given)]
        if same_expression(*bare):
            return True
    parts = _parts(gold), _parts(given)
    symbols = [set().union(*(x.free_symbols for x in side)) for side in parts]
    point = {x: sympy.Rational(7 + 4 * n, 13) for n, x in enumerate(sorted(symbols[0], key=str))}
    values = [[_Value(_exact(x).doit().subs(point), x.has(sympy.Float)) for x in y] for y in parts]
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
    return answer.xreplace({x: sympy.Rational(str(x)) for x in answer.atoms(sympy.Float)})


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
        return _significant_digits(gold.number) >= FLOAT_DIGITS - 1 and _rounds(given, error)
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
    return max(sympy.multiplicity(factor, decimal.q) for factor in (2, 5))


def _significant_digits(decimal: Any) -> int:
    return (
        len(str(abs(int(decimal * 10 ** _decimal_places(decimal))))) if decimal.is_Rational else 0
    )
