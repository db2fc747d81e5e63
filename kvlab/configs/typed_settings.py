"""Converts values to the annotated types of a dataclass's fields, for users' own settings."""

import dataclasses
import typing
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from kvlab.configs.limits import shown
from kvlab.errors import KvlabError

_RULES = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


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
    """Returns a value as the annotated type, or raises an error that names `setting`."""
    types = types_in(annotation)
    if isinstance(value, bool) and bool not in types and (int in types or float in types):
        raise KvlabError(f"{setting} = {value}: expected a number, not true or false.")
    try:
        # Inside a tuple, since pydantic takes no config for an annotation that is a dataclass.
        return TypeAdapter(tuple[annotation], config=_RULES).validate_python((value,))[0]
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise KvlabError(f"{setting} = {shown(value)}: {reason}.") from None


def constructed(kind: Any, values: dict[str, Any], name: str) -> Any:
    """Builds a dataclass, and reports a ValueError from its own checks as a user's mistake."""
    try:
        return kind(**values)
    except KvlabError:
        raise
    except ValueError as error:
        raise KvlabError(f"The settings of {name} are not valid: {error}") from error
