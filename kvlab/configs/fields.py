"""The field types and validation rules that all configs share."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

RULES = ConfigDict(extra="forbid", allow_inf_nan=False)


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


_Number = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(ge=1), _Number]
CountOrZero = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]
