"""Divides a policy's budget among layers and KV heads, in fixed shares.

Every head keeps the tokens that the policy protects. The rest of the budget is divided by the
shares, and rounded down, so that the mean over all heads is never more than the budget.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvlab.errors import KvlabError
from kvlab.retention.base import Policy
from kvlab.retention.budgets import clip, limits_with

Shares = tuple[tuple[int, ...], ...]  # [layer][group], in units of 1 / `_WHOLE` of the mean
_WHOLE = 1 << 10  # integers, so that the host and the device round alike
_INT32_MAX = 2**31 - 1
KEPT = 1 / 8  # of the tokens, over all heads, when shares are measured
_EVEN = 0.2  # of the budget is divided evenly, as in Ada-KV (Feng et al., arXiv 2407.11550)


def shares_by_threshold(scores: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Counts each head's tokens among the best of all, from each layer's [group, token] scores.

    A score of NaN does not count.
    """
    threshold = np.nanquantile(np.concatenate(scores, axis=None), 1 - KEPT, method="lower")
    counts = [np.sum(x >= threshold, axis=1) for x in scores]
    mean = np.concatenate(counts).mean() or 1
    return [_EVEN + (1 - _EVEN) * x / mean for x in counts]


def normalised(weights: Mapping[int, Any], apart: Mapping[int, bool], num_layers: int) -> Shares:
    """Turns a weight for each group of each softmax layer into shares.

    A layer whose heads are not stored `apart` has one share, their mean. All rows have one length:
    a shorter one repeats itself, and a layer without a KV cache has zeros.
    """
    each = {index: np.asarray(x, np.float64) for index, x in weights.items()}
    together = np.concatenate([*each.values()])
    if not (np.isfinite(together).all() and together.min() >= 0 and together.any()):
        raise KvlabError("budget_shares must be finite and 0 or more, and not all 0.")
    each = {index: x if apart[index] else x.mean(keepdims=True) for index, x in each.items()}
    table = np.zeros((num_layers, max(map(len, each.values()))), int)
    for index, x in each.items():
        table[index] = np.resize(np.floor(_WHOLE * x / together.mean() + 1e-6), table.shape[1])
    return tuple(map(tuple, table.tolist()))


def head_budgets(policy: Policy, shares: Shares | None, prompt_length: Any, own: Any = None) -> Any:
    """Returns the [row, layer, group] budgets for an array of prompt lengths, NumPy's or JAX's.

    Without shares, all layers and groups have the policy's budget, and those two axes have size 1.
    `own` gives each row a budget in place of the policy's.
    """
    length = prompt_length[:, None, None]
    budget, first, window = limits_with(policy, None if own is None else own[:, None, None], length)
    budget = budget + 0 * length
    if shares is None:
        return budget
    # With room for one interval in every head, all heads can evict at the same steps.
    interval = policy.at_once or clip((budget - policy.protects_prompt * length) // 8, 1, 128)
    spare, parts = clip(budget - first - window - interval, 0, None), np.array(shares, np.int32)
    # A head's budget saturates below the int32 limit, which no sequence reaches.
    fixed, blocks = budget - spare, spare // _WHOLE
    blocks = blocks.clip(None, ((_INT32_MAX - fixed) // parts.clip(1) - 1).clip(0))
    return fixed + blocks * parts + spare % _WHOLE * parts // _WHOLE
