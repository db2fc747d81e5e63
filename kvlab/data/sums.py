"""A constructed reasoning task, whose answer depends on a few results from early in a long trace.

    47215?a=1!b:1,c=3!d:0,e=4!f:9,g=9!h:3, ... ####1349

The question is five digits. The results, marked with `=`, are their running sums modulo 10, and
the answer repeats them. The other steps are random digits that look much the same.
"""

import random
import string
from collections.abc import Iterator

NAME = "generated:sums"
MARKER = "####"
# With its end of text, a trace is 160 bytes, and so fills one row of the `tiny-reasoner` preset
_STEPS = (string.ascii_lowercase + string.ascii_uppercase)[:36]
_SPLITS = {"test": slice(0, 5000), "train": slice(5000, None)}


def problems(split: str) -> Iterator[tuple[str, str]]:
    """Questions and their answers. No question is in both splits."""
    for number in random.Random(0).sample(range(100_000), 100_000)[_SPLITS[split]]:
        digits = [int(digit) for digit in f"{number:05}"]
        yield f"{number:05}?", "".join(str(sum(digits[:n]) % 10) for n in range(2, 6))


def traces() -> Iterator[str]:
    """Each training question with its working and its answer."""
    noise = random.Random(1)
    for question, answer in problems("train"):
        results = dict(zip(_STEPS[::2], answer, strict=False))
        steps = (
            f"{x}={results[x]}!" if x in results else f"{x}:{noise.randrange(10)}," for x in _STEPS
        )
        yield f"{question}{''.join(steps)}{MARKER}{answer}\n"
