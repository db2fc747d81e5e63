"""Builds eviction policies from names and settings, as the command line gives them."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvlab.errors import KvlabError, unknown
from kvlab.retention.base import POLICIES, Policy


def make_policy(name: str, **settings: Any) -> Policy | None:
    """Builds the named eviction policy, or returns None for "full" (no eviction).

    A setting of None or False counts as not given.
    """
    settings = _given(settings)
    if name != "full" and name not in POLICIES:
        raise KvlabError(unknown("policy", name, ["full", *POLICIES]))
    if stray := settings.keys() - _settings_of(name):
        flag = min(stray).replace("_", "-")
        raise KvlabError(f"--{flag} has no effect with --policy {name}. Change one of them.")
    if name != "full" and "budget" not in settings:
        raise KvlabError(f"--policy {name} needs a --budget: the most tokens that a step sees.")
    return None if name == "full" else POLICIES[name](**settings)


def sweep(names: Sequence[str], budgets: Sequence[int], **settings: Any) -> list[Policy | None]:
    """Builds each named policy at each budget.

    A setting goes to the policies that accept it, and is refused if none does.
    """
    settings, policies = _given(settings), list[Policy | None]()
    taken = set[str]().union(*map(_settings_of, names))
    for name in names:
        own = {
            key: x for key, x in settings.items() if key in _settings_of(name) or key not in taken
        }
        sizes: Sequence[int | None] = budgets if name != "full" or not taken else ()
        policies += [make_policy(name, budget=size, **own) for size in sizes or [None]]
    return policies


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in settings.items() if x is not None and x is not False}


def _settings_of(name: str) -> set[str]:
    return (
        {field.name for field in dataclasses.fields(POLICIES[name])} if name in POLICIES else set()
    )


def describe(policy: Policy | None) -> dict[str, Any]:
    """Returns the `policy`, `budget` and `policy_settings` that a result reports, fit for JSON."""
    if policy is None:
        return {"policy": "full", "budget": None, "policy_settings": {}}
    settings = {x.name: getattr(policy, x.name) for x in dataclasses.fields(policy)}
    plain = {name: _plain(x) for name, x in settings.items()}
    return {"policy": policy.name, "budget": plain["budget"], "policy_settings": plain}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    if isinstance(value, str | int | float | None):
        return value
    return str(value) if isinstance(value, os.PathLike) else type(value).__name__
