"""The field types and validation rules that all configs share."""

from numbers import Integral
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationInfo

from kvlab.configs.limits import check_limit, shown
from kvlab.errors import KvlabError

RULES = ConfigDict(extra="forbid", allow_inf_nan=False)


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _within_limit(count: int, info: ValidationInfo) -> int:
    check_limit(str(info.field_name), count)
    return count


_Number, _Limited = BeforeValidator(_refuse_bool), AfterValidator(_within_limit)
Count = Annotated[int, Field(ge=1), _Number, _Limited]
CountOrZero = Annotated[int, Field(ge=0), _Number, _Limited]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]


def check_count(name: str, value: int, least: int = 1) -> None:
    """Refuses an argument that is not a whole number between `least` and its limit."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise KvlabError(f"{name} must be a whole number of at least {least}, not {shown(value)}.")
    check_limit(name, value)


def check_seed(seed: int) -> None:
    """Refuses a seed that is not a whole number from 0 to 2**32 - 1."""
    check_count("seed", seed, least=0)
    if seed >= 2**32:  # JAX would drop the high bits
        raise KvlabError(f"seed must be below 2**32, not {seed}.")


def check_counts(least: int = 1, /, **counts: int | None) -> None:
    """Applies `check_count` to each named argument that is not None."""
    for name, count in counts.items():
        if count is not None:
            check_count(name, count, least)
