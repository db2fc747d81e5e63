"""Prose, code and maths that need no download, to score a model on when there is no other text."""

import itertools
import random
from collections.abc import Iterator
from pydoc_data import topics

from kvlab.configs.sections import DataConfig
from kvlab.data.sources import Document, Source, find_source

_DOCUMENT_CHARACTERS = 16_000  # enough to fill a long window
_NAMES = ("Amara", "Bo", "Chiara", "Dmitri", "Esi", "Farid", "Greta", "Hugo", "Isha", "Jonas")
_THINGS = ("apples", "bricks", "candles", "envelopes", "marbles", "notebooks", "plates", "tiles")


def mixed_sources() -> dict[str, Source]:
    """Returns Python's language reference, its standard library, and generated word problems."""
    return {
        "prose": Source("Python's language reference", [], lambda: _joined(_reference())),
        "code": Source("Python's standard library", [], _modules),
        "maths": Source("generated word problems", [], lambda: _joined(_word_problems())),
    }


def _joined(pieces: Iterator[str]) -> Iterator[Document]:
    document: list[str] = []
    for piece in pieces:
        document.append(piece + "\n\n")
        if sum(map(len, document)) >= _DOCUMENT_CHARACTERS:
            yield ["".join(document)]
            document = []


def _reference() -> Iterator[str]:
    """Yields the reference's paragraphs of running text, each once and on one line."""
    paragraphs = (x for _, text in sorted(topics.topics.items()) for x in text.split("\n\n"))
    prose = (" ".join(x.split()) for x in paragraphs if x[:1].isalpha() and x[-1] == ".")
    return iter(dict.fromkeys(prose))


def _modules() -> Iterator[Document]:
    texts = ("".join(x) for x in find_source(None, DataConfig()).documents())
    long = (text for text in texts if len(text) >= 2 * _DOCUMENT_CHARACTERS)
    return ([x[-_DOCUMENT_CHARACTERS:].partition("\n")[2]] for x in long)  # past the licence


def _word_problems() -> Iterator[str]:
    rng = random.Random(0)
    for number in itertools.count(1):
        (name, other), things = rng.sample(_NAMES, 2), rng.choice(_THINGS)
        a, b, c = rng.randint(3, 19), rng.randint(12, 95), rng.randint(2, 35)
        problems = [
            f"{name} has {a} boxes of {b} {things}, and gives {other} {c} {things}. How many "
            f"remain?\nSolution: The boxes hold {a} * {b} = {a * b}. That leaves {a * b} - {c} = "
            f"{a * b - c} {things}.",
            f"{name} buys {b} {things} at ${a} each, and {other} buys {c}. What do they pay "
            f"together?\nSolution: They buy {b} + {c} = {b + c} {things}, which cost {b + c} * {a} "
            f"= ${(b + c) * a}.",
            f"{name} covers {a * b} km in {a} hours. {other} goes {c} km/h faster. How far does "
            f"{other} get in that time?\nSolution: {name}'s speed is {a * b} / {a} = {b} km/h, so "
            f"{other}'s is {b + c} km/h. In {a} hours that makes {a} * {b + c} = {a * (b + c)} km.",
            f"{name} multiplies a number by {a}, adds {b} and gets {a * c + b}. Find the number.\n"
            f"Solution: Call it x. Then {a}x + {b} = {a * c + b}, so {a}x = {a * c} and x = {c}.",
        ]
        yield f"Problem {number}. {rng.choice(problems)}"
