"""The synthetic recall tasks of the Kimi Linear paper (arXiv 2510.26692), as token ids.

Each task returns at most `length` tokens, and marks those that the earlier tokens determine.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvlab.errors import KvlabError

SHORTEST = 8
_STACKS = 64


class Example(NamedTuple):
    """A token sequence, and a mask of the tokens that the model must predict."""

    tokens: np.ndarray
    answers: np.ndarray


def mqar(rng: np.random.Generator, length: int, vocab: int) -> Example:
    """Returns key-value pairs, then the same pairs shuffled, whose values are the answers.

    This is multi-query associative recall (MQAR; Arora et al., 2023).
    """
    count, half = length // 4, vocab // 2
    if count > half:
        raise KvlabError(
            f"mqar at {length} tokens needs {count} keys, and a vocabulary of {vocab} has {half}. "
            f"Use a shorter length, or a model with a vocab_size of at least {2 * count}."
        )
    pairs = np.stack([rng.choice(half, count, replace=False), rng.integers(half, vocab, count)], 1)
    index = np.arange(4 * count)
    return Example(
        np.concatenate([pairs, rng.permutation(pairs)]).ravel(),
        (index >= 2 * count) & (index % 2 == 1),
    )


def palindrome(rng: np.random.Generator, length: int, vocab: int) -> Example:
    """Returns random tokens, the separator 0, and the same tokens in reverse as the answers."""
    half = rng.integers(1, vocab, (length - 1) // 2)
    return Example(
        np.concatenate([half, [0], half[::-1]]), np.arange(2 * len(half) + 1) > len(half)
    )


def stack(rng: np.random.Generator, length: int, vocab: int) -> Example:
    """Returns pushes and pops on 64 stacks. The popped items are the answers.

    An operation is three tokens: 0 to push or 1 to pop, the stack, and the item. The last is a pop.
    """
    count, first_item = length // 3, 2 + _STACKS
    if vocab < first_item + 2:
        raise KvlabError(f"stack needs a vocab_size of at least {first_item + 2}, not {vocab}.")
    names = rng.integers(2, first_item, count).tolist()
    items, draws = rng.integers(first_item, vocab, count).tolist(), rng.random((count, 2)).tolist()
    stacks: dict[int, list[int]] = {}
    steps = []
    for step, (name, item, (coin, choice)) in enumerate(zip(names, items, draws, strict=True)):
        held = sum(map(len, stacks.values()))
        last, must_keep_one = step == count - 1, step == count - 2 and held == 1
        if held and (last or (coin < 0.4 and not must_keep_one)):
            name = list(stacks)[int(choice * len(stacks))]
            steps.append((1, name, stacks[name].pop()))
            if not stacks[name]:
                del stacks[name]
        else:
            stacks.setdefault(name, []).append(item)
            steps.append((0, name, item))
    triples = np.array(steps)
    return Example(triples.ravel(), (triples[:, :1] * [0, 0, 1] == 1).ravel())


TASKS: dict[str, Callable[[np.random.Generator, int, int], Example]] = {
    "mqar": mqar,
    "palindrome": palindrome,
    "stack": stack,
}


def task_named(data: object) -> str | None:
    """Returns the task that `data` names, as `generated:TASK` or a list of only that."""
    if isinstance(data, list | tuple) and len(data) == 1:
        data = data[0]
    return next((task for task in TASKS if data == f"generated:{task}"), None)


def random_for(split: str, *numbers: int) -> np.random.Generator:
    """Returns a random generator seeded by the split and `numbers`, so splits are independent."""
    return np.random.default_rng([("train", "validation", "test").index(split), *numbers])
