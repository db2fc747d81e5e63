"""A constructed reasoning task, whose answer depends on a few results from early in a long trace.

    43210044?a=C,b:14,c=I,d:03,e=K,f:40,g=S,h:32,i:00, ... z:21,\\boxed{CIKS}

The question is four pairs of digits. Each result, marked with `=`, is a pair's sum modulo 5,
written in five letters of its own. The answer repeats them. The other steps are random digits.
"""

import random
import string
from collections.abc import Iterator

NAME = "generated:sums"
MARKER = "\\boxed"
_BASE, _DIGITS = 5, 8
_LABELS = string.ascii_lowercase
_JUMP_PROBABILITY = 0.3
_SPLITS = {"test": slice(0, 5000), "train": slice(5000, None)}


def problems(split: str) -> Iterator[tuple[str, str]]:
    """Yields questions with their answers. No question is in both splits."""
    for number in random.Random(0).sample(range(_BASE**_DIGITS), 50_000)[_SPLITS[split]]:
        digits = [number // _BASE**place % _BASE for place in range(_DIGITS)]
        pairs = enumerate(zip(digits[::2], digits[1::2], strict=True))
        results = (string.ascii_uppercase[_BASE * n + (a + b) % _BASE] for n, (a, b) in pairs)
        yield "".join(map(str, digits)) + "?", "".join(results)


def traces() -> Iterator[str]:
    """Yields each training question as one text, with its reasoning trace and its answer."""
    noise = random.Random(1)
    for question, answer in problems("train"):
        results = dict(zip(_LABELS[:_DIGITS:2], answer, strict=True))
        steps = (
            f"{x}={results[x]}," if x in results else f"{x}:{noise.randrange(100):02},"
            for x in _labels(noise)
        )
        yield f"{question}{''.join(steps)}{MARKER}{{{answer}}}"


def _labels(noise: random.Random) -> Iterator[str]:
    """Yields the letters that label a training trace's steps, from a to z with random jumps.

    After the four results, the next label is sometimes a random one. Otherwise every trace would
    have the same length, a model would infer its position from the size of its KV cache, and any
    eviction would derail it. The next letter stays the likeliest, so greedy decoding never jumps.
    """
    place = 0
    while place < len(_LABELS) - 1:
        yield _LABELS[place]
        jumps = place >= _DIGITS - 1 and noise.random() < _JUMP_PROBABILITY
        place = noise.randrange(_DIGITS, len(_LABELS)) if jumps else place + 1
    yield _LABELS[-1]
