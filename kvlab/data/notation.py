"""Rewrites numbers in the forms that math-verify reads correctly."""

import re
import unicodedata
from decimal import Decimal

_SYMBOLS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{FRACTION SLASH}": "/",
    "\N{DIVISION SLASH}": "/",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "\N{DOT OPERATOR}": r"\cdot ",
    "\N{GREEK SMALL LETTER PI}": r"\pi ",
    "\N{INFINITY}": r"\infty ",
}
_SPACE = r"(?:[ ~]|\\[,;:! ])"
_START = r"(?<![\w.^/])(?<!\^-)"  # of a number that is no part of a name, exponent or fraction
_THOUSANDS = re.compile(rf"{_START}[1-9]\d{{0,2}}(?:(?:\{{,\}}|,\\! ?|\\,| )\d{{3}})+(?![\d/])")
_MANTISSA = r"(?<!\d,)(?P<mantissa>\d+(?:\.\d*)?|\.\d+)"
_E_NOTATION = re.compile(
    rf"(?<![\w.]){_MANTISSA}(?:[eE]|\\(?:text|mathrm)\{{[eE]\}})(?P<exponent>[-+]?\d+)(?!\w|\.\d)"
)
_POWER_OF_TEN = re.compile(
    rf"{_START}(?<!/ ){_MANTISSA}{_SPACE}*(?:\\times|\\cdot|[x*]){_SPACE}*10 ?(?:\^|\*\*) ?"
    r"(?P<open>[{(] ?)?(?P<exponent>[-+]?\d+)(?(open) ?[})])(?![\d^!]|\.\d)"
)
_MIXED = re.compile(
    rf"{_START}(\d{{1,99}})(?:(?:{_SPACE}+| and )(\d{{1,99}})/(\d{{1,99}})(?![\d/^]|\.\d)"
    rf"|{_SPACE}*\\[dt]?frac\{{(\d{{1,99}})\}}\{{(\d{{1,99}})\}}(?!\^))"
)
_MATH = re.compile(r"(?s)(\$\$.*?\$\$|\$[^$\n]*\$|\\\(.*?\\\)|\\\[.*?\\\])")
_LONGEST_EXPONENT = 3  # digits; a number with a longer one is not written out


def standard(text: str, e_is_exponent: bool = True) -> str:
    """Rewrites Unicode, scientific notation, grouped thousands and mixed numbers."""
    if not text.isascii():
        text = _without_unicode(text)
    text = _THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    text = _POWER_OF_TEN.sub(_written_out, text)
    if e_is_exponent:
        text = _E_NOTATION.sub(_written_out, text)
    return _MIXED.sub(_improper, text)


def may_hold_eulers_number(text: str) -> bool:
    """Whether it has a form such as 2e-1, which is 0.2 or one less than twice e."""
    return bool(re.search(r"(?<![\d.])[2-9]e[-+][1-9](?!\d)", text))


def with_math_delimiters(prose: str) -> str:
    """Puts dollar signs around bare powers, roots and multiples of pi, to have them read whole."""
    factor = r"(?:\^\{[^{}]*\}|\\sqrt\{[^{}]*\}|\\pi ?)"
    bare = rf"(?<!\S)-?[\d.]*{factor}+(?:/\d+)?(?=[\s.,]|$)"
    parts = _MATH.split(prose)
    parts[::2] = [re.sub(bare, r"$\g<0>$", part) for part in parts[::2]]
    return "".join(parts)


def _without_unicode(text: str) -> str:
    def plain(match: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", match[0])

    def fraction(match: re.Match[str]) -> str:
        return "\\frac{{{}}}{{{}}}".format(*re.split("[/\N{FRACTION SLASH}]", plain(match)))

    # NFKC alone would turn 1½ into 11/2, and 10² into 102.
    text = re.sub("[¼-¾⅐-⅞]|[⁰¹²³⁴-⁹]+[/\N{FRACTION SLASH}][₀-₉]+", fraction, text)
    text = re.sub("[⁺⁻]?[⁰¹²³⁴-⁹]+", lambda x: f"^{{{plain(x)}}}", text)
    text = re.sub("[₀-₉]+", lambda x: f"_{{{plain(x)}}}", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SYMBOLS))
    text = re.sub(r"√(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|\w))", r"\\sqrt{\1\2\3}", text)
    return re.sub(r"\d", lambda digit: str(int(digit[0])), text)


def _written_out(number: re.Match[str]) -> str:
    mantissa, exponent = number["mantissa"], number["exponent"]
    if len(exponent.lstrip("+-0")) > _LONGEST_EXPONENT:
        return rf"({mantissa}\cdot10^{{{exponent}}})"
    return format(Decimal(f"{mantissa}e{exponent}"), "f")


def _improper(mixed: re.Match[str]) -> str:
    whole, top, bottom = (int(x) for x in mixed.groups() if x)
    return rf"\frac{{{whole * bottom + top}}}{{{bottom}}}" if top < bottom else mixed[0]
