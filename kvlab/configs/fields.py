"""Validates settings with pydantic: those of kvlab's configs, and of users' own dataclasses."""

import dataclasses
import functools
import re
import typing
from numbers import Integral
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from kvlab.configs.limits import check_limit
from kvlab.errors import KvlabError, shown

_Class = TypeVar("_Class", bound=type)
_RULES = ConfigDict(extra="forbid", allow_inf_nan=False)
_USERS_RULES = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _within_limit(count: int, info: pydantic.ValidationInfo) -> int:
    check_limit(str(info.field_name), count)
    return count


_Number, _Limited = BeforeValidator(_refuse_bool), AfterValidator(_within_limit)
Count = Annotated[int, Field(ge=1), _Number, _Limited]
CountOrZero = Annotated[int, Field(ge=0), _Number, _Limited]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
def config_class(kind: _Class) -> _Class:
    """Makes a frozen, keyword-only dataclass that raises a KvlabError for an invalid field."""
    built: Any = pydantic.dataclasses.dataclass(kind, frozen=True, kw_only=True, config=_RULES)
    validating_init = built.__init__

    @functools.wraps(validating_init)
    def init(self: Any, *args: Any, **settings: Any) -> None:
        try:
            validating_init(self, *args, **settings)
        except ValidationError as error:
            location = _most_specific(error)["loc"]
            # Only a section is followed by a field's name. Other entries are types and indices.
            in_section = location and dataclasses.is_dataclass(getattr(built, str(location[0]), 0))
            raise _refusal(error, ".".join(map(str, location[: 2 if in_section else 1]))) from None

    built.__init__ = init
    return built


def _most_specific(error: ValidationError) -> Any:
    """Picks one of pydantic's errors, of which a union has one per type. Our own come first."""
    problems = error.errors()
    return next((x for x in problems if x["type"] == "value_error"), problems[0])


def _refusal(error: ValidationError, setting: str) -> KvlabError:
    problem = _most_specific(error)
    if isinstance(cause := problem.get("ctx", {}).get("error"), KvlabError):
        field = setting.rpartition(".")[2]  # a field's own check does not know its section
        return KvlabError(re.sub(f"^{re.escape(field)}(?= is )", setting, str(cause)))
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return KvlabError(f"{setting} = {shown(problem['input'])}: {reason}.")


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


def setting_names(kind: Any) -> list[str]:
    """Returns the names of the fields that a dataclass's constructor takes."""
    return [field.name for field in dataclasses.fields(kind) if field.init]


def annotation_of(kind: Any, name: str) -> Any:
    """Returns a field's annotation, or `Any` if the annotations name types that are not defined."""
    try:
        return typing.get_type_hints(kind, include_extras=True)[name]
    except NameError:
        written = kind.__dataclass_fields__[name].type
        return Any if isinstance(written, str) else written


def types_in(annotation: Any) -> list[Any]:
    """Returns the innermost types of an annotation, such as int and NoneType for `int | None`."""
    return [x for part in typing.get_args(annotation) for x in types_in(part)] or [annotation]


def converted(value: Any, annotation: Any, setting: str) -> Any:
    """Converts a value to the annotated type of a user's field. An error names `setting`."""
    types = types_in(annotation)
    if isinstance(value, bool) and bool not in types and (int in types or float in types):
        raise KvlabError(f"{setting} = {value}: expected a number, not true or false.")
    try:
        # Inside a tuple, since pydantic takes no config for an annotation that is a dataclass.
        adapter = pydantic.TypeAdapter(tuple[annotation], config=_USERS_RULES)
        return adapter.validate_python((value,))[0]
    except ValidationError as error:
        raise _refusal(error, setting) from None


def constructed(kind: Any, values: dict[str, Any], name: str) -> Any:
    """Builds a dataclass, and reports a ValueError from its own checks as a user's mistake."""
    try:
        return kind(**values)
    except KvlabError:
        raise
    except ValueError as error:
        raise KvlabError(f"The settings of {name} are not valid: {error}") from error
