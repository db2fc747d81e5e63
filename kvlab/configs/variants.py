"""The names that `attention` may take, and the settings of users' own attention variants.

A user's settings are a frozen dataclass, which becomes a section of the config.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from kvlab.configs.fields import annotation_of, constructed, converted, setting_names
from kvlab.errors import KvlabError, shown, unknown

HYBRIDS = {"gdn-h": ("gdn", "mla"), "kimi-linear": ("kda", "mla")}
LOCAL_GLOBAL = "local-global"  # GQA, with sliding windows where a hybrid has linear attention
_HYBRID_PERIOD = 4

_variants = {"mha", "mqa", "gqa", "mla", "lrkv", "gdn", "kda"}
SECTIONS: dict[str, Any] = {}  # the settings class of each user's variant, by section name


def declare(name: str) -> None:
    """Lets configs name a user's variant. The name must also be usable as a folder's."""
    if name in HYBRIDS or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise KvlabError(
            f"Cannot call a variant {name!r}. Use lower-case letters, digits, - and _, "
            f"and none of {', '.join(HYBRIDS)}."
        )
    _variants.add(name)


def is_local_global(attention: str | tuple[str, ...]) -> bool:
    """Returns whether `attention` is kvlab's local-global, and not a user's variant so named."""
    return attention == LOCAL_GLOBAL and LOCAL_GLOBAL not in _variants


def is_global(index: int, num_layers: int) -> bool:
    """Returns whether a named hybrid has full attention in a layer: each fourth, and the last."""
    return (index + 1) % _HYBRID_PERIOD == 0 or index + 1 == num_layers


def layer_variants(attention: str | tuple[str, ...], num_layers: int) -> tuple[str, ...]:
    """Expands a variant, a named hybrid or a repeating pattern into each layer's variant."""
    if isinstance(attention, str) and attention in HYBRIDS:
        linear, full = HYBRIDS[attention]
        return tuple(full if is_global(i, num_layers) else linear for i in range(num_layers))
    if is_local_global(attention):
        return ("gqa",) * num_layers
    pattern = (attention,) if isinstance(attention, str) else attention
    for name in pattern:
        if name not in _variants:
            hybrids = {*HYBRIDS, LOCAL_GLOBAL} if isinstance(attention, str) else set()
            raise KvlabError(
                f"{unknown('attention', name, _variants | hybrids)} "
                "For a variant of your own, import its module first, or pass --plugin MODULE."
            )
    if not pattern or num_layers % len(pattern):
        raise KvlabError(
            f"The attention pattern has {len(pattern)} entries, which does not divide "
            f"num_layers = {num_layers}. List every layer, or a period that divides them."
        )
    return pattern * (num_layers // len(pattern))


def section_of(variant: str) -> str:
    """Returns the name of a variant's section. As in every setting's name, - becomes _."""
    return variant.replace("-", "_")


def check_definition(variant: str, kind: Any, taken: Collection[str]) -> None:
    """Refuses a settings class that a config could not hold, hash or save."""
    if section_of(variant) in taken:
        raise KvlabError(f"Configs already have a setting {variant!r}. Rename the variant.")
    options = vars(kind).get("__dataclass_params__") if isinstance(kind, type) else None
    if not (options and options.frozen and options.eq):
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
    names = setting_names(kind)
    given = given if isinstance(given, Mapping) else values_of(given)
    if stray := given.keys() - set(names):
        raise KvlabError(unknown(f"setting of {section}", min(stray), names))
    values = {}
    for name, value in {**values_of(kind()), **given}.items():
        values[name] = value = converted(value, annotation_of(kind, name), f"{section}.{name}")
        if not _is_plain(value):
            raise KvlabError(
                f"{section}.{name} is a {type(value).__name__}, which a config cannot hold. "
                "Annotate it as a number, a bool, text, None or a tuple of these."
            )
    return constructed(kind, values, section)


def normalised(given: Any) -> tuple[tuple[str, Any], ...]:
    """Returns sorted (section, settings) pairs without defaults, so that equal configs are ==."""
    try:
        built = {section_of(name): build(section_of(name), x) for name, x in dict(given).items()}
    except (TypeError, AttributeError) as error:
        raise KvlabError(f"variants must map names to settings, not {shown(given)}.") from error
    return tuple((name, x) for name, x in sorted(built.items()) if x != build(name, {}))


def values_of(settings: Any) -> dict[str, Any]:
    """Returns the arguments that would construct a dataclass again."""
    return {name: getattr(settings, name) for name in setting_names(settings)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)
