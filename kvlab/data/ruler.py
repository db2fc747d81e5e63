"""Generated long-context tasks, after RULER (Hsieh et al., arXiv 2404.06654).

All tasks but `quote`, and their scoring, are RULER's. The wording and the filler are kvlab's, so
the scores compare models and policies with each other, and not with RULER's tables.
"""

import functools
import itertools
import re
import textwrap
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvlab.data.sources import Source

Filler = Callable[[int], list[str]]  # returns sentences, of at least a token for each unit of size

_SENTENCES = (
    "The river runs past the mill.",
    "Clouds drift over the hill.",
    "The road bends to the north.",
    "A light burns in the window.",
    "The wind moves through the trees.",
)
_SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=[.!?][\"'\u201d\u2019)]) |(?<=[\u3002\uff01\uff1f])")
_LONGEST_WORD = 20  # characters; a script without spaces is measured in pieces of this size
_LONGEST_SENTENCE = 500  # characters; text without full stops still has places for a needle
_SYLLABLES = [a + b for a, b in itertools.product("bdfgklmnprstvz", "aeiou")]
_PASSAGE = (  # prose, since small models lose their place in sentences of one pattern
    "Last spring, a merchant named {name} left {city} with {number} {colour} {things}. "
    "The journey took {number} days, because heavy snow had closed every pass near {city}. "
    "At an inn, an old sailor called {name} offered {number} {things} for a {colour} horse. "
    "Nobody there knew that customs officers from {city} were searching for stolen {things}. "
    "When morning came, young {name} counted only {number} {colour} {things} under some straw. "
    "Judge {name} later fined them all {number} crowns, and sent their {things} back to {city}. "
    "Today, visitors can still see those {colour} {things} inside one small museum outside {city}."
)
_PASSAGE_WORDS = {
    "name": "Anna Boris Clara David Elena Frank Grace Henry Irene James Karen Louis Maria Oscar",
    "city": "Paris London Rome Berlin Madrid Vienna Dublin Cairo Tokyo Boston Moscow Athens",
    "number": "three four five six seven eight nine ten eleven twelve twenty thirty forty fifty",
    "colour": "red green blue yellow black white grey brown silver golden purple orange",
    "things": "boxes chairs lamps books coats plates baskets clocks bottles maps drums bells hats",
}


class Question(NamedTuple):
    """A long-context prompt, and the strings that a correct answer contains."""

    prompt: str  # its last line is the question
    opening: str  # the start of the answer, which the model continues
    references: list[str]

    @property
    def context(self) -> str:
        """The prompt without its question."""
        return self.prompt.rpartition("\n")[0]

    def score(self, answer: str) -> float:
        """Returns the fraction of the references that the answer contains, ignoring case."""
        return float(np.mean([x.lower() in answer.lower() for x in self.references]))


class Quotation(Question):
    """A question whose one reference is a passage to copy."""

    def score(self, answer: str) -> float:
        """Returns the fraction of the passage's words that come before the first error."""
        wanted, given = (re.findall(r"\w+", x) for x in (self.references[0], answer))
        right = itertools.takewhile(bool, map(str.__eq__, wanted, given))
        return sum(right) / len(wanted)


@dataclass(frozen=True)
class Haystack:
    """The start of a user's text, in which a task hides its facts. White space is collapsed."""

    name: str
    words: list[str]  # each with the space that follows it

    @classmethod
    def read(cls, source: Source, most_words: int) -> "Haystack":
        """Joins the documents in order, and stops reading once it has enough words."""
        text = ""
        for piece in (x for pieces in source.documents() for x in itertools.chain(pieces, " ")):
            text += re.sub(r"\s+", " ", text[-1:] + piece)[bool(text) :]
            if len(text) > (_LONGEST_WORD + 1) * most_words:
                break
        return cls(source.name, re.findall(rf"\S{{1,{_LONGEST_WORD}}} ?", text)[:most_words])

    def sentences(self, size: int) -> list[str]:
        """Returns the sentences in the first `size` words. The last may be cut short."""
        sentences = _SENTENCE_END.split("".join(self.words[:size]))
        return [part for x in sentences for part in textwrap.wrap(x.strip(), _LONGEST_SENTENCE)]


def _repeated_sentences(size: int) -> list[str]:
    """Returns the default filler: `size` sentences, which repeat the same five."""
    return list(itertools.islice(itertools.cycle(_SENTENCES), size))


def _words(rng: np.random.Generator, count: int) -> list[str]:
    """Returns distinct nonsense words of equal length, so that none contains another."""
    size = 3 if count < len(_SYLLABLES) ** 3 // 2 else 4
    numbers = rng.choice(len(_SYLLABLES) ** size, count, replace=False)
    digits = np.stack(np.unravel_index(numbers, (len(_SYLLABLES),) * size), axis=1)
    return ["".join(_SYLLABLES[x] for x in word) for word in digits]


def _scattered(depths: np.ndarray, facts: list[str], filler: list[str]) -> str:
    """Returns the filler's sentences with the facts among them, in order, at depths from 0 to 1."""
    sentences = list(filler)
    for depth, fact in reversed(list(zip(sorted(depths), facts, strict=True))):
        sentences.insert(round(depth * len(filler)), fact)
    return " ".join(sentences)


def _codes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Returns distinct numbers of seven digits, as strings."""
    return (10**6 + rng.choice(9 * 10**6, shape, replace=False)).astype(str)


def _ask_for_codes(text: str, names: list[str], codes: list[str]) -> Question:
    wanted = " and ".join(names)
    noun, verb = ("code", "is") if len(codes) == 1 else ("codes", "are")
    return Question(
        f"Read this text and remember its codes.\n{text}\nWhat {verb} the {noun} for {wanted}?",
        f"The {noun} for {wanted} {verb}",
        codes,
    )


def _needles(
    keys: int,
    values: int,
    asked: int,
    rng: np.random.Generator,
    size: int,
    filler: Filler = _repeated_sentences,
) -> Question:
    """Returns a needle-in-a-haystack question about `asked` of `keys` keys, with `values` each."""
    names, numbers = _words(rng, keys), _codes(rng, keys, values)
    facts = [
        f"The code for {x} is {n}." for x, row in zip(names, numbers, strict=True) for n in row
    ]
    facts = rng.permutation(facts).tolist()
    text = _scattered(rng.random(len(facts)), facts, filler(size))
    return _ask_for_codes(text, names[:asked], numbers[:asked].ravel().tolist())


def _only_needles(are_uuids: bool, rng: np.random.Generator, size: int) -> Question:
    """Returns a question about one needle among `size` others (RULER's niah_multikey_2 and 3)."""
    if are_uuids:
        ids = [str(uuid.UUID(bytes=rng.bytes(16), version=4)) for _ in range(2 * (size + 1))]
        names, codes = ids[::2], ids[1::2]
    else:
        names, codes = _words(rng, size + 1), _codes(rng, size + 1).tolist()
    lines = (f"The code for {name} is {code}." for name, code in zip(names, codes, strict=True))
    asked = rng.integers(len(names))
    return _ask_for_codes("\n".join(lines), [names[asked]], [codes[asked]])


def _quote(rng: np.random.Generator, size: int, filler: Filler = _repeated_sentences) -> Question:
    """Returns a request to copy a story with random details from the text's first half.

    The answer opens with the first sentence, so that a model need not follow instructions.
    """
    unused = {kind: rng.permutation(x.split()).tolist() for kind, x in _PASSAGE_WORDS.items()}
    passage = re.sub(r"\{(\w+)\}", lambda blank: unused[blank[1]].pop(), _PASSAGE)
    first, rest = passage.split(". ", 1)
    text = _scattered(rng.random(1) / 2, [passage], filler(size))
    return Quotation(
        f"Read this text and remember it.\n{text}\nRepeat the story of the merchant word for word.",
        f"{first}.",
        [rest],
    )


def _variables(
    rng: np.random.Generator, size: int, filler: Filler = _repeated_sentences
) -> Question:
    """Returns a variable-tracking question, whose value passes along four assignments."""
    names, value = [x.upper() for x in _words(rng, 5)], str(rng.integers(10**4, 10**5))
    facts = [f"Let {x} = {y}." for x, y in zip(names, [value, *names], strict=False)]
    text = _scattered(rng.random(len(facts)), facts, filler(size))
    return Question(
        f"Follow the assignments in this text.\n{text}\nWhich variables equal {value}?",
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


# Each task takes a random generator and a size. These also take a `filler`.
HAYSTACK_TASKS: dict[str, Callable[..., Question]] = {
    "needle": functools.partial(_needles, 1, 1, 1),
    "needle-multikey": functools.partial(_needles, 4, 1, 1),
    "needle-multivalue": functools.partial(_needles, 1, 4, 1),
    "needle-multiquery": functools.partial(_needles, 4, 1, 4),
    "variable-tracking": _variables,
    "quote": _quote,
}
TASKS: dict[str, Callable[..., Question]] = {
    **HAYSTACK_TASKS,
    "needles-only": functools.partial(_only_needles, False),
    "needles-only-uuid": functools.partial(_only_needles, True),
    "common-words": _common_words,
    "frequent-words": _frequent_words,
}
