"""Finds where a cache can resume when the chat template has rewritten what it holds.

Many templates remove a reply's thinking once another turn follows. Evicted tokens and recurrent
states cannot be taken back, so reading resumes from the cache at which the last turn began.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kvlab.errors import KvlabError
from kvlab.inference.prompts import encode
from kvlab.model.bare_arrays import with_own_classes
from kvlab.model.cache import Cache, empty_cache, record_of, recorded
from kvlab.model.decoder import Decoder


def shared_length(history: np.ndarray, sequences: Sequence[np.ndarray]) -> int:
    """Returns how many of the first tokens all sequences have, with at least one to follow."""
    length = min(len(history), *(len(x) - 1 for x in sequences))
    differs = np.any([x[:length] != history[:length] for x in sequences], axis=0)
    return int(differs.argmax()) if differs.any() else length


def lasting_length(model: Decoder, history: np.ndarray, messages: Sequence[Any]) -> int:
    """Returns how many of a conversation's tokens the template keeps when a user's turn follows."""
    try:
        following = encode(model, [*messages, {"role": "user", "content": "x"}], False)
    except KvlabError:  # the template takes no such turn, which is reported if one comes
        return len(history)
    return shared_length(history, [following])


def rewound(model: Decoder, cache: Cache, row: int, length: int) -> tuple[Cache, np.ndarray]:
    """Returns a cache of one row, and the tokens that bring it to the row's first `length`."""
    record = record_of(cache)
    assert record.tokens is not None
    history, conversation = record.tokens[row], record.conversation(row)
    if length == len(history):
        return cache.take([row]), history[:0]
    if conversation and conversation.can_resume_within(length):
        base = with_own_classes(model, conversation.start).take([conversation.start_row])
    else:
        empty = empty_cache(model, cache.spec, 1, 1)
        base = recorded(empty, replace(record_of(empty), asked_policy=record.asked_policy))
    try:
        if cache.policy:
            cache.policy.check_prompt(length)
    except KvlabError:  # a share of so few tokens is too small, so they wait for the new turn
        return base, history[:0]
    return base, history[record_of(base).fed[0] : length]
