"""Refuses mistakes in an eviction policy's settings, or in the definition of a user's own."""

import dataclasses
import inspect
from numbers import Real
from typing import Any

import numpy as np

from kvlab.configs.limits import shown
from kvlab.errors import KvlabError, unknown

STATISTICS = ("mass", "rating", "layer_rating", "queries", "query_moments", "keys", "values")
MAX_QUERIES_KEPT = 1 << 12  # each eviction holds their logits for every slot and head


def check_number(name: str, value: Any, lowest: float, highest: float) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and lowest <= value <= highest):  # type: ignore[operator]
        raise KvlabError(
            f"{name} must be at least {lowest:,} and at most {highest:,}, not {shown(value)}."
        )


def check_switch(name: str, value: Any) -> None:
    if not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise KvlabError(f"{name} must be True or False, not {shown(value)}.")


def check_fields(kind: Any) -> None:
    """Refuses annotated attributes without @dataclass, which the constructor would ignore."""
    class_variables = kind.__dataclass_fields__.keys() - {x.name for x in dataclasses.fields(kind)}
    for owner in (x for x in kind.__mro__ if "__dataclass_fields__" not in vars(x)):
        if not hasattr(owner, "__dataclass_fields__"):  # a mixin, which is no policy
            continue
        annotated = inspect.get_annotations(owner).items()
        if fields := [
            x for x, y in annotated if "ClassVar" not in str(y) and x not in class_variables
        ]:
            raise KvlabError(
                f"{owner.__name__} declares {', '.join(fields)}, but is not a dataclass, so "
                "they are not its settings. Decorate it with @dataclass(frozen=True, kw_only=True)."
            )


def check_needs(policy: Any) -> None:
    name = type(policy).__name__
    if not isinstance(policy.needs, set | frozenset):
        raise KvlabError(f'{name}.needs must be a set, such as frozenset({{"mass"}}).')
    if strangers := policy.needs - set(STATISTICS):
        raise KvlabError(f"In {name}.needs: {unknown('statistic', min(strangers), STATISTICS)}")
    if {"rating", "layer_rating"} <= policy.needs:
        raise KvlabError(
            f'{name} needs both "rating" and "layer_rating", but a slot has one rating. Remove one.'
        )
    if "queries" in policy.needs and policy.queries_kept < 1:
        raise KvlabError(
            f'{name} needs "queries", but keeps none. Override its property `queries_kept` with '
            "the number of latest queries to score with."
        )
    if policy.queries_kept > MAX_QUERIES_KEPT:
        raise KvlabError(
            f"{name} would store {policy.queries_kept:,} queries, and the limit is "
            f"{MAX_QUERIES_KEPT:,}. Lower --window."
        )
