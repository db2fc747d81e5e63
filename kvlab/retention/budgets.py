"""Turns a policy's budget into a number of tokens for each row, layer and KV head.

Every head keeps the tokens that the policy protects. The rest of the budget is divided in fixed
shares, and rounded down, so that the mean over all heads is never more than the budget.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import jax
import numpy as np

from kvlab.errors import KvlabError

_Policy = TypeVar("_Policy")
SHARE_STEPS = 10_000  # the largest denominator of a share, whose square must fit in int32
Shares = tuple[tuple[int, ...], ...]  # [layer][group], in units of 1 / `_UNIT` of the mean
_UNIT = 1 << 10  # integers, so that the host and the device round alike
_INT32_MAX = 2**31 - 1
CALIBRATION_SHARE = 1 / 8  # of all heads' tokens count as the best when shares are measured
_EVEN_SHARE = 0.2  # of the budget, as in Ada-KV (Feng et al., arXiv 2407.11550)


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
    """Returns the policy with a budget that is a share turned into tokens of this length."""
    budget = getattr(policy, "budget", 0)
    if not is_share(budget):
        return policy
    return dataclasses.replace(policy, budget=int(tokens_in(budget, length)))  # type: ignore[type-var]


def limits_with(policy: Any, budgets: Any, prompt_length: Any) -> tuple[Any, Any, Any]:
    """Returns `policy.limits`, computed from each row's own budget if `budgets` are given."""
    if budgets is not None:  # `dataclasses.replace` would validate, and refuse an array
        object.__setattr__(policy := copy.copy(policy), "budget", budgets)
    return policy.limits(prompt_length)


def clip(x: Any, lowest: int, highest: int | None) -> Any:
    """Clips a number, a NumPy array or a traced array, and keeps it of that kind."""
    if isinstance(x, np.ndarray | jax.Array):
        return x.clip(lowest, highest)
    return int(np.clip(x, lowest, highest))


def shares_by_threshold(scores: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Weights each head by its number of top-scoring tokens, from [group, token] scores by layer.

    A score of NaN does not count.
    """
    threshold = np.nanquantile(
        np.concatenate(scores, axis=None), 1 - CALIBRATION_SHARE, method="lower"
    )
    counts = [np.sum(x >= threshold, axis=1) for x in scores]
    mean = np.concatenate(counts).mean() or 1
    return [_EVEN_SHARE + (1 - _EVEN_SHARE) * x / mean for x in counts]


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
        table[index] = np.resize(np.floor(_UNIT * x / together.mean() + 1e-6), table.shape[1])
    return tuple(map(tuple, table.tolist()))


def head_budgets(policy: Any, shares: Shares | None, prompt_length: Any, own: Any = None) -> Any:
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
    fixed, blocks = budget - spare, spare // _UNIT
    blocks = blocks.clip(None, ((_INT32_MAX - fixed) // parts.clip(1) - 1).clip(0))
    return fixed + blocks * parts + spare % _UNIT * parts // _UNIT
