"""Budgets that are a share of a sequence's length."""

import copy
import dataclasses
from fractions import Fraction
from typing import Any, TypeVar

import jax
import numpy as np

_Policy = TypeVar("_Policy")
SHARE_STEPS = 10_000  # the largest denominator of a share, whose square must fit in int32


def is_share(budget: Any) -> bool:
    return isinstance(budget, float | np.floating) and bool(0 < budget < 1)


def tokens_in(budget: float, length: Any) -> Any:
    """Returns the budget in tokens: a share of `length` rounded down, and at least 2."""
    if not is_share(budget):
        return budget
    # In integers, so that the host and the device round alike.
    above, below = Fraction(float(budget)).limit_denominator(SHARE_STEPS).as_integer_ratio()
    return clip(length // below * above + length % below * above // below, 2, None)


def for_length(policy: _Policy, length: int) -> _Policy:
    """Fixes a share to its number of tokens for one length, such as a document's."""
    budget = getattr(policy, "budget", 0)
    if not is_share(budget):
        return policy
    return dataclasses.replace(policy, budget=int(tokens_in(budget, length)))  # type: ignore[type-var]


def limits_with(policy: Any, budgets: Any, prompt_length: Any) -> tuple[Any, Any, Any]:
    """Returns the policy's `limits`, with each row's own budget in place of its, if given."""
    if budgets is not None:  # `dataclasses.replace` would validate, and refuse an array
        object.__setattr__(policy := copy.copy(policy), "budget", budgets)
    return policy.limits(prompt_length)


def clip(x: Any, lowest: int, highest: int | None) -> Any:
    """Clips a number, a NumPy array or a traced array, and keeps it of that kind."""
    if isinstance(x, np.ndarray | jax.Array):
        return x.clip(lowest, highest)
    return int(np.clip(x, lowest, highest))
