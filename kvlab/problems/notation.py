"""Rewrites mathematical answers into the forms that math-verify parses correctly."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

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
    "\N{DEGREE SIGN}": r"^{\circ}",
    **dict.fromkeys("€£¥₹", ""),
}
_SPACE = r"(?:[ ~]|\\[,;:! ])"
_START = r"(?<![\w.^/])(?<!\^-)"  # of a number that is no part of a name, exponent or fraction
_THOUSANDS = re.compile(rf"{_START}[1-9]\d{{0,2}}(?:(?:\{{,\}}|,\\! ?|\\,|[ _'])\d{{3}})+(?![\d/])")
_MANTISSA = r"(?<!\d,)(?P<mantissa>\d+(?:\.\d*)?|\.\d+)"
_E_NOTATION = re.compile(
    rf"(?<![\w.]){_MANTISSA}(?:[eE]|\\(?:text|mathrm)\{{[eE]\}})(?P<exponent>[-+]?\d+)(?!\w|\.\d)"
)
_POWER_OF_TEN = re.compile(
    rf"{_START}(?<!/ ){_MANTISSA}{_SPACE}*(?:\\times|\\cdot|[x*]){_SPACE}*10 ?(?:\^|\*\*) ?"
    r"(?P<open>[{(] ?)?(?P<exponent>[-+]?\d+)(?(open) ?[})])(?![\d^!]|\.\d)"
)
_MIXED = re.compile(
    rf"{_START}(\d{{1,99}})(?:(?:{_SPACE}+| and | ?\\text\{{ and \}} ?)"
    rf"(\d{{1,99}})/(\d{{1,99}})(?![\d/^]|\.\d)"
    rf"|{_SPACE}*\\[dt]?frac\{{(\d{{1,99}})\}}\{{(\d{{1,99}})\}}(?!\^))"
)
_REPEATING = re.compile(rf"{_START}(\d{{0,99}})\.(\d{{0,99}})\\(?:overline|bar)\{{(\d{{1,99}})\}}")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SCALE_WORD = "|".join(_SCALES)
_SET_BUILDER = re.compile(r"\\\{ ?[a-z] ?(?:\||\\mid|:)([^,{}]*)\\\}")  # {x | x < 1}
_SCALED = re.compile(rf"{_START}{_MANTISSA}{_SPACE}*(?P<text>\\text\{{ ?)?(?P<word>{SCALE_WORD})\b")
_STYLES = r"^\*\*|\*\*$|\\(?:[lL]arge|underline|color\{\w+\})"
_UNIT = r"(?!(?:percent|sin|cos|tan|cot|log|exp|sqrt|abc|xyz)\b)(?:[A-Za-z]{3,}|[cmk]m|kg|ft|m/s)"
_QUANTITY = re.compile(  # such as "18 eggs a day", "Total: 1,250" or "20 cm^{2}"
    r"(?:\\text\{ ?)?(?:[A-Za-z]{3,}[A-Za-z ]*: ?\}? ?|[a-z] ?= ?)?\\?\$?"
    r"(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+|/\d+)?)"
    rf"(?: \$?{_UNIT}(?:[ /][A-Za-z]+)*(?:\^\{{?[23]\}}?)?| ?\^\{{\\circ\}}[CF]?"
    r"|\^\{\\text\{(?:st|nd|rd|th)\}\})?[}$]*"
)
_MATH = re.compile(r"(?s)(\$\$.*?\$\$|\$[^$\n]*\$|\\\(.*?\\\)|\\\[.*?\\\])")
FLOAT_DIGITS = 15  # that a 64-bit float holds
_LONGEST_EXPONENT = 3  # digits; a number with a longer one is not written out


def standard(text: str, literally: bool = False) -> str:
    """Rewrites Unicode, scientific notation, grouped thousands, repeating and mixed numbers.

    `literally` gives the other reading of a text that `is_ambiguous`.
    """
    if not text.isascii():
        text = _without_unicode(text)
    text = _THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    text = _POWER_OF_TEN.sub(_written_out, _SET_BUILDER.sub(r"\1", text))
    if not literally:
        text = _SCALED.sub(_multiplied, _E_NOTATION.sub(_written_out, text))
    return _REPEATING.sub(_as_fraction, _MIXED.sub(_improper, text))


def is_ambiguous(text: str) -> bool:
    """Returns whether a text has a number that can be read in two ways.

    2e-1 may hold Euler's number, and "5 million" may answer "How many millions?".
    """
    return bool(re.search(r"(?<![\d.])[2-9]e[-+][1-9](?!\d)", text) or _SCALED.search(text))


def without_labels(answer: str) -> str:
    """Removes the styles, words and units around a boxed or gold answer."""
    answer = re.sub(_STYLES, "", answer)
    answer = re.sub(r"^(?:\s|=|≈|\\approx|\\[,; ])+|(?<!\\)(?:\\[,; ]|\.)\s*$", "", answer)
    quantity = _QUANTITY.fullmatch(answer.strip())
    return quantity[1].replace(",", "") if quantity else answer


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


def _multiplied(number: re.Match[str]) -> str:
    value = Decimal(f"{number['mantissa']}e{_SCALES[number['word']]}")
    return f"{value:f}{number['text'] or ''}".replace("{", "{ ")


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, period = repeating.groups()
    tail = Fraction(int(period), 10 ** len(period) - 1)
    value = (int(whole + fixed or 0) + tail) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
