"""Turns a budget that is a share into tokens, for each window by its own length."""

from collections.abc import Sequence

import numpy as np

from kvlab.errors import KvlabError
from kvlab.retention import Policy
from kvlab.retention.budgets import for_length, is_share, limits_with, tokens_in

_MOST_EXCESS = 1.1  # of the mean budget over the share's, from windows that are too short for it


def budgets_by_length(policy: Policy | None, lengths: Sequence[int]) -> np.ndarray | None:
    """Returns a window's budget for each length up to the longest, or None without a share.

    A window whose share cannot hold the tokens that the policy protects, such as the last few
    tokens of a document, gets just enough. Text with much of that is refused.
    """
    if policy is None or not is_share(policy.budget):
        return None
    for_length(policy, max(lengths)).check_prompt(1)
    shares = tokens_in(policy.budget, np.arange(max(lengths) + 1))
    budgets = shares.astype(np.int32)
    while True:
        _, first, window = limits_with(policy, budgets, 1)
        if not (too_small := first + np.maximum(window, 1) > budgets).any():
            break
        budgets += too_small
    given, asked = (np.average(x[list(lengths)], weights=lengths) for x in (budgets, shares))
    if given > _MOST_EXCESS * asked:
        raise KvlabError(
            f"Much of this text is so short that {policy.budget:g} of it cannot hold the "
            f"{budgets[0]} tokens that {policy.name} always keeps. Raise --budget, lower --sinks "
            "or --window, or give longer documents."
        )
    return budgets
