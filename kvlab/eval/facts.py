"""Hides made-up facts in a text, so that a cache can be asked for them without any labels.

None of their wording is among the openings from which a scorer's text is sampled.
"""

from typing import NamedTuple

import numpy as np

from kvlab.data.tokenizers import Tokenizer

KINDS = ("number", "name", "record", "code", "quotation")
_TOKENS_PER_FACT, _MAX_FACTS = 128, 32  # in a document
_PLACES = """bakery observatory aquarium brewery chapel foundry gallery greenhouse hangar infirmary
    kiln library monastery museum nursery pavilion quarry reservoir stable theatre vineyard
    warehouse windmill workshop armoury boathouse dairy embassy granary hostel laundry mint
    pharmacy refinery shipyard tannery""".split()  # noqa: SIM905
_GIVEN = "Amara Bastian Chiara Dmitri Esme Farid Hana Joaquin Leila Niall Rosalind Yusuf"
_FAMILY = "Abernathy Castellano Dubois Eriksen Galloway Ishikawa Nakamura Petrov Quigley Villanueva"
_ADJECTIVES = "amber bitter careful dusty eager faithful humble idle narrow quiet rusty wise"
_NOUNS = "badger candle drummer falcon ferry ladder miller otter pilgrim river sparrow weaver"
_VERBS = "awaits betrays counts defends envies greets guides mocks praises shelters warns wins"


class Fact(NamedTuple):
    kind: str
    start: str  # of its statement, up to the answer
    answer: str
    end: str
    question: str  # that asks for it in other words


class Question(NamedTuple):
    """A fact, with the tokens of its start and of its answer."""

    fact: Fact
    prompt: np.ndarray
    answer: np.ndarray


class Document(NamedTuple):
    tokens: np.ndarray
    questions: list[Question]
    window: int  # that it was made from


def documents_with_facts(
    tokenizer: Tokenizer, windows: list[np.ndarray], count: int, seed: int
) -> list[Document]:
    """Returns documents that hold at least `count` facts, or none if the windows are too short.

    They take the windows in turn, and as often as need be. Each leaves room in its window for a
    question and the answer, and all have one length and as many facts.
    """
    context, random = len(windows[0]), np.random.default_rng(seed)
    each = int(np.clip(context // _TOKENS_PER_FACT, 1, _MAX_FACTS))
    asked = [
        [
            _question(tokenizer, _fact(KINDS[(first + n) % len(KINDS)], place, random))
            for n, place in enumerate(random.choice(_PLACES, each, replace=False))
        ]
        for first in range(0, count, each)
    ]
    longest = max((len(x.prompt) + len(x.answer) for own in asked for x in own), default=0)
    # Evenly through the windows, whose kinds of text come in runs.
    chosen = np.arange(len(asked)) * len(windows) // max(len(asked), 1)
    documents = []
    for index, own in zip(chosen.tolist(), asked, strict=True):
        tokens = _with_statements(tokenizer, windows[index], context - longest, own, random)
        if tokens is None:
            return []
        documents.append(Document(tokens, own, index))
    return documents


def _fact(kind: str, place: str, random: np.random.Generator) -> Fact:
    def word(words: str) -> str:
        return random.choice(words.split())

    def digits(count: int) -> int:
        return int(random.integers(10 ** (count - 1), 10**count))

    if kind == "number":
        start, asked = f"The access code for the {place} is", f"What is the {place}'s access code?"
        return Fact(kind, start, f" {digits(8)}", ".", asked)
    if kind == "name":
        name = f" {word(_GIVEN)} {word(_FAMILY)}"
        return Fact(kind, f"The {place} was designed by", name, ".", f"Who designed the {place}?")
    if kind == "record":
        tag = f"{''.join(random.choice([*'JNQSVWXZ'], 2))}-{digits(4)}-{digits(2)}"
        asked = f'What is the tag of the site "{place}"?'
        return Fact(kind, f'{{"site": "{place}", "tag": "', tag, '", "open": true}', asked)
    if kind == "code":
        name = f"{place.upper()}_TIMEOUT_MS"
        return Fact(kind, f"{name} =", f" {digits(4)}", "", f"What is {name} set to?")
    subject, thing, time = (f"{word(_ADJECTIVES)} {word(_NOUNS)}" for _ in range(3))
    motto = f"the {subject} {word(_VERBS)} no {thing} without its {time}"
    start, asked = f'The motto of the {place} reads: "', f"What is the motto of the {place}?"
    return Fact(kind, start, motto, '".', asked)


def _question(tokenizer: Tokenizer, fact: Fact) -> Question:
    start, whole = (tokenizer.encode(f"\n{fact.start}{x}", False) for x in ("", fact.answer))
    size = min(len(start), len(whole) - 1)
    shared = int(np.cumprod(start[:size] == whole[:size]).sum())  # a token may span both
    return Question(fact, whole[:shared], whole[shared:])


def _with_statements(
    tokenizer: Tokenizer,
    window: np.ndarray,
    length: int,
    questions: list[Question],
    random: np.random.Generator,
) -> np.ndarray | None:
    """Puts the facts after random sentences or lines, unless they would crowd out the text."""
    statements = [
        np.r_[x.prompt, x.answer, tokenizer.encode(f"{x.fact.end}\n", False)] for x in questions
    ]
    if (room := length - sum(map(len, statements))) < max(length // 3, 1):
        return None
    texts = map(tokenizer.token_text, window[:room].tolist())
    ends = [n + 1 for n, x in enumerate(texts) if "\n" in x or x.endswith((".", "。"))]
    choices = ends if len(ends) >= len(questions) else np.arange(1, room + 1)
    pieces = np.split(window[:room], np.sort(random.choice(choices, len(questions))))
    shuffled = [statements[n] for n in random.permutation(len(statements))]
    joined = [x for pair in zip(pieces, shuffled, strict=False) for x in pair]
    return np.concatenate([*joined, pieces[-1]]).astype(np.int32)
