"""Keeps prompts and answers within the context that a model states."""

import math

from kvlab.errors import KvlabError, advice
from kvlab.model.decoder import Decoder
from kvlab.retention import Policy


def context_limit(model: Decoder, extrapolate: bool = False) -> float:
    """Returns the most tokens that a sequence may have, or infinity.

    A model without `max_positions` states no limit, and learned positions cannot extrapolate.
    """
    if model.position_table is not None:
        return model.config.position_limit
    is_bounded = model.config.max_positions and not extrapolate
    return model.config.usable_context if is_bounded else math.inf


def check_context(model: Decoder, length: int, extrapolate: bool, subject: str) -> None:
    """Refuses a sequence that is longer than the context. `subject` is such as "The prompt"."""
    if length <= (limit := context_limit(model, extrapolate)):
        return
    if model.position_table is None:
        remedy = advice(
            "use fewer tokens", "pass --extrapolate to go past it, at a loss of quality"
        )
    else:
        remedy = f"It has learned {limit} positions: use fewer tokens, or a model with RoPE."
    raise KvlabError(
        f"{subject} reaches token {length:,}, past the model's context of {limit:,}. {remedy}"
    )


def attention_span(policy: Policy | None, length: int, at_once: int) -> int:
    """Returns how many positions attention spans when `length` tokens are read `at_once` at a time.

    That is all of them, unless the policy closes the gap that its evictions leave.
    """
    if policy is None or not policy.moves_sinks:
        return length
    return min(length, policy.limits(length)[0] + at_once)


def answer_room(model: Decoder, policy: Policy | None, length: int, extrapolate: bool) -> float:
    """Returns how many tokens may follow a prompt. The first needs no position of its own."""
    limit = context_limit(model, extrapolate)
    if policy is not None and policy.moves_sinks and policy.limits(length)[0] <= limit:
        return math.inf
    return max(limit - length, 1)
