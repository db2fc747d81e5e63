"""A constructed reasoning task, whose answer depends on a few results from early in a long trace.

    43210044?a=2!b:1,c=3!d:0,e=0!f:4,g=3!h:3, ... ####2303.

The question is four pairs of digits. The results, marked with `=`, are each pair's sum modulo 5,
and the answer repeats them. The other steps are random digits that look much the same.
"""

import random
import string
from collections.abc import Iterator

NAME = "generated:sums"
MARKER = "####"
_BASE, _DIGITS = 5, 8
# With its end of text, a trace is then 160 bytes: one row of the `tiny-reasoner` preset.
_STEPS = string.ascii_letters[:35]
_SPLITS = {"test": slice(0, 5000), "train": slice(5000, None)}


def problems(split: str) -> Iterator[tuple[str, str]]:
    """Questions and their answers. No question is in both splits."""
    for number in random.Random(0).sample(range(_BASE**_DIGITS), 50_000)[_SPLITS[split]]:
        digits = [number // _BASE**place % _BASE for place in range(_DIGITS)]
        results = ((a + b) % _BASE for a, b in zip(digits[::2], digits[1::2], strict=True))
        yield "".join(map(str, digits)) + "?", "".join(map(str, results))


def traces() -> Iterator[str]:
    """Each training question with its working and its answer."""
    noise = random.Random(1)
    for question, answer in problems("train"):
        results = dict(zip(_STEPS[::2], answer, strict=False))
        steps = (
            f"{x}={results[x]}!" if x in results else f"{x}:{noise.randrange(_BASE)},"
            for x in _STEPS
        )
        yield f"{question}{''.join(steps)}{MARKER}{answer}.\n"
