"""Generated long-context tasks, after RULER (Hsieh et al., arXiv 2404.06654).

The tasks and their scoring are RULER's. The wording and the filler are kvlab's, so the scores
compare models and policies with each other, and not with RULER's tables.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_FILLER = (
    "The river runs past the mill.",
    "Clouds drift over the hill.",
    "The road bends to the north.",
    "A light burns in the window.",
    "The wind moves through the trees.",
)
_SYLLABLES = [a + b for a, b in itertools.product("bdfgklmnprstvz", "aeiou")]


class Question(NamedTuple):
    """A long-context prompt, and the strings that a correct answer contains."""

    prompt: str
    opening: str  # the start of the answer, which the model continues
    references: list[str]

    def score(self, answer: str) -> float:
        """Returns the fraction of the references that the answer contains, ignoring case."""
        return float(np.mean([x.lower() in answer.lower() for x in self.references]))


def _words(rng: np.random.Generator, count: int) -> list[str]:
    """Returns distinct nonsense words of equal length, so that none contains another."""
    size = 3 if count < len(_SYLLABLES) ** 3 // 2 else 4
    numbers = rng.choice(len(_SYLLABLES) ** size, count, replace=False)
    digits = np.stack(np.unravel_index(numbers, (len(_SYLLABLES),) * size), axis=1)
    return ["".join(_SYLLABLES[x] for x in word) for word in digits]


def _haystack(rng: np.random.Generator, facts: list[str], size: int) -> str:
    """Returns `size` filler sentences with the facts inserted in order, at random depths."""
    sentences = list(itertools.islice(itertools.cycle(_FILLER), size))
    for depth, fact in reversed(list(zip(sorted(rng.random(len(facts))), facts, strict=True))):
        sentences.insert(round(depth * size), fact)
    return " ".join(sentences)


def _needles(keys: int, values: int, asked: int, rng: np.random.Generator, size: int) -> Question:
    """Returns a needle-in-a-haystack question about `asked` of `keys` keys, with `values` each."""
    names = _words(rng, keys)
    numbers = (10**6 + rng.choice(9 * 10**6, (keys, values), replace=False)).astype(str)
    facts = [
        f"The code for {x} is {n}." for x, row in zip(names, numbers, strict=True) for n in row
    ]
    text, wanted = (
        _haystack(rng, rng.permutation(facts).tolist(), size),
        " and ".join(names[:asked]),
    )
    noun, verb = ("code", "is") if asked * values == 1 else ("codes", "are")
    return Question(
        f"Read this text and remember its codes.\n{text}\nWhat {verb} the {noun} for {wanted}?",
        f"The {noun} for {wanted} {verb}",
        numbers[:asked].ravel().tolist(),
    )


def _variables(rng: np.random.Generator, size: int) -> Question:
    """Returns a variable-tracking question, whose value passes along four assignments."""
    names, value = [x.upper() for x in _words(rng, 5)], str(rng.integers(10**4, 10**5))
    facts = [f"Let {x} = {y}." for x, y in zip(names, [value, *names], strict=False)]
    return Question(
        f"Follow the assignments in this text.\n{_haystack(rng, facts, size)}\n"
        f"Which variables equal {value}?",
        f"The five variables that equal {value} are",
        names,
    )


def _top_words(rng: np.random.Generator, counts: np.ndarray, top: int) -> Question:
    words = _words(rng, len(counts))
    text = " ".join(rng.permutation(np.repeat(words, counts)))
    return Question(
        f"Count the words in this list.\n{text}\nWhich {top} words appear most often?",
        f"The {top} most frequent words are",
        words[:top],
    )


def _common_words(rng: np.random.Generator, size: int) -> Question:
    """Returns a question about ten words that occur ten times each, among `size` single words."""
    return _top_words(rng, np.repeat([10, 1], [10, size]), 10)


def _frequent_words(rng: np.random.Generator, size: int) -> Question:
    """Returns a question about the top three words, whose counts follow Zipf's law (exponent 2)."""
    return _top_words(rng, (32 + size) // np.arange(1, 51) ** 2, 3)


TASKS: dict[str, Callable[[np.random.Generator, int], Question]] = {
    "needle": functools.partial(_needles, 1, 1, 1),
    "needle-multikey": functools.partial(_needles, 4, 1, 1),
    "needle-multivalue": functools.partial(_needles, 1, 4, 1),
    "needle-multiquery": functools.partial(_needles, 4, 1, 4),
    "variable-tracking": _variables,
    "common-words": _common_words,
    "frequent-words": _frequent_words,
}
