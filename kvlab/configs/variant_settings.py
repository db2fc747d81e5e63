"""The settings of users' attention variants. Each variant's are a section of the config."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from kvlab.configs import typed_settings
from kvlab.errors import KvlabError, unknown

SECTIONS: dict[str, Any] = {}  # each settings dataclass, by the name of its section


def section_of(variant: str) -> str:
    """Returns the name of a variant's section. As in every setting's name, - becomes _."""
    return variant.replace("-", "_")


def check_definition(variant: str, kind: Any, taken: Collection[str]) -> None:
    """Refuses a settings class that a config could not hold, hash or save."""
    if section_of(variant) in taken:
        raise KvlabError(f"Configs already have a setting {variant!r}. Rename the variant.")
    if not (isinstance(kind, type) and "__dataclass_fields__" in vars(kind)) or not (
        vars(kind)["__dataclass_params__"].frozen and vars(kind)["__dataclass_params__"].eq
    ):
        raise KvlabError(
            f"The settings of {variant} must be a class decorated with @dataclass(frozen=True)."
        )
    for field in dataclasses.fields(kind):
        if field.init and field.default is field.default_factory is dataclasses.MISSING:
            raise KvlabError(f"{kind.__name__}.{field.name} has no default. Give it one.")
    build(section_of(variant), {}, kind)


def build(section: str, given: Any, kind: Any = None) -> Any:
    """Returns a section's validated settings, from a dataclass or a mapping of some fields."""
    if (kind := kind or SECTIONS.get(section)) is None:
        raise KvlabError(f"No variant {section!r} has settings. Import its module first.")
    names = typed_settings.setting_names(kind)
    given = given if isinstance(given, Mapping) else _fields(given)
    if stray := given.keys() - set(names):
        raise KvlabError(unknown(f"setting of {section}", min(stray), names))
    values = {
        name: typed_settings.converted(
            x, typed_settings.annotation_of(kind, name), f"{section}.{name}"
        )
        for name, x in {**_fields(kind()), **given}.items()
    }
    for name, value in values.items():
        if not _is_plain(value):
            raise KvlabError(
                f"{section}.{name} is a {type(value).__name__}, which a config cannot hold. "
                "Annotate it as a number, a bool, text, None or a tuple of these."
            )
    return typed_settings.constructed(kind, values, section)


def normalised(given: Any) -> tuple[tuple[str, Any], ...]:
    """Returns sorted (section, settings) pairs without defaults, so that equal configs are ==."""
    built = {section_of(name): build(section_of(name), x) for name, x in dict(given).items()}
    return tuple((name, x) for name, x in sorted(built.items()) if x != build(name, {}))


def to_dict(settings: Any) -> dict[str, Any]:
    """Returns one section as JSON-compatible data."""
    return to_jsonable_python(_fields(settings))


def _fields(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in typed_settings.setting_names(settings)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)
