"""Builds configs from presets, YAML files and overrides, and converts them to plain data."""

import dataclasses
import logging
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from kvlab.configs import typed_settings, variant_settings
from kvlab.configs.config import Config
from kvlab.configs.limits import shown
from kvlab.configs.yaml_reader import LONGEST_CONFIG, KindOf, parse_yaml, setting_name
from kvlab.errors import KvlabError, advice, check_version, command_flags, unknown
from kvlab.io.files import as_path, write_text
from kvlab.io.records import DEEPEST
from kvlab.io.text_files import read_text

FORMAT_VERSION = 1
_PRESETS = {path.stem: path for path in (Path(__file__).parent / "presets").glob("*.yaml")}
_ADAPTER = TypeAdapter(Config)


def preset(name: str, **changes: Any) -> Config:
    """Returns a preset with changes. A dict changes part of a section: `mla={"latent": 8}`."""
    if name not in _PRESETS:
        raise KvlabError(unknown("preset", name, _PRESETS))
    return resolve(name, changes)


def read_config(path: str | Path) -> Config:
    """Reads a config from YAML. If the file has `preset: NAME`, its settings change that preset."""
    return from_dict(_read_settings(as_path(path)), source=str(path))


def write_config(config: Config, path: str | Path) -> None:
    """Writes every setting of a config to a YAML file that `read_config` reads back."""
    settings = {"format_version": FORMAT_VERSION, **to_dict(config)}
    write_text(as_path(path), yaml.safe_dump(settings, sort_keys=False))


def resolve(config: Config | str | Path, changes: Mapping[str, Any] | None = None) -> Config:
    """Returns the config that a Config, preset name or YAML path gives, with `changes` applied."""
    source = "" if isinstance(config, Config) or config in _PRESETS else str(config)
    return from_dict(stated(config) | flatten(changes or {}), source)


def stated(config: Config | str | Path) -> dict[str, Any]:
    """Returns the settings that a preset or a YAML file states, or all of a Config's settings."""
    if isinstance(config, Config):
        return flatten(to_dict(config))
    if not isinstance(config, str | Path):
        raise KvlabError(
            f"Expected a config, a preset's name or a YAML file, not a {type(config).__name__}. "
            "To train on from a model, pass it as `model=`."
        )
    if config in _PRESETS:
        return _read_settings(_PRESETS[str(config)])
    if (path := as_path(config)).suffix in (".yaml", ".yml") or path.is_file():
        return _read_settings(path)
    remedy = advice("or give a YAML file's path", "start from a trained model with --model")
    raise KvlabError(f"{unknown('preset', str(config), _PRESETS)} {remedy}")


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the optional arguments that were left at None."""
    return {key: value for key, value in settings.items() if value is not None}


def combine(settings: Mapping[str, Any] | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `settings` with the named arguments that are not None.

    Where the two disagree, a command refuses. In Python the argument wins, with a warning.
    """
    flat, named = flatten(settings or {}), given(arguments)
    if command_flags.get() is not None:
        _add(flat, named)
    for key, value in named.items():
        if flat.get(key, value) != value:
            logging.getLogger("kvlab").warning(
                f"`settings` has {key} = {shown(flat[key])}, but the named argument's "
                f"{shown(value)} is used. Remove one."
            )
    return flat | named


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads KEY=VALUE strings, whose values are YAML, into settings under dotted keys."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip() and text.strip()):
            raise KvlabError(
                f"--set takes KEY=VALUE, such as num_layers=2, not {shown(assignment)}."
            )
        key = setting_name(key)
        if text.lstrip().startswith("#"):
            raise KvlabError(f"--set {key}: # starts a comment in YAML. Put the value in quotes.")
        settings = flatten({key: parse_yaml(text, f"--set {key}", _kind_of, key)})
        if twice := settings.keys() & changes.keys():
            raise KvlabError(f"{min(twice)!r} is set twice with --set. Remove one.")
        changes |= settings
    return changes


def to_dict(config: Config) -> dict[str, Any]:
    """Returns a config as nested, JSON-compatible data.

    A user's variant has a section if a layer uses it, or if its settings are not the defaults.
    """
    data = _ADAPTER.dump_python(config, mode="json", exclude={"variants"})
    used = map(variant_settings.section_of, config.layer_variants)
    for section in sorted({*used, *dict(config.variants)} & variant_settings.SECTIONS.keys()):
        data[section] = variant_settings.to_dict(config.settings_of(section))
    return data


def from_dict(settings: Mapping[str, Any], source: str = "") -> Config:
    """Builds and validates a config from nested or dotted settings. Errors name `source`."""
    prefix = f"{source}: " if source else ""
    known = flatten(to_dict(Config()))
    for section, kind in variant_settings.SECTIONS.items():
        known |= {f"{section}.{name}": None for name in typed_settings.setting_names(kind)}
    nested: dict[str, Any] = {}
    for key, value in flatten(settings).items():
        if key not in known:
            raise KvlabError(prefix + _unknown_setting(key, known))
        section, _, field = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    nested["variants"] = {x: nested.pop(x) for x in variant_settings.SECTIONS if x in nested}
    try:
        return _ADAPTER.validate_python(nested)
    except ValidationError as error:
        raise KvlabError(prefix + _describe(error, known)) from None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings under dotted keys. Refuses two values for one setting."""
    if prefix.count(".") > DEEPEST:
        raise KvlabError(f"The settings are nested past the limit of {DEEPEST} levels.")
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        name = f"{prefix}{key}"
        _add(flat, flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value})
    return flat


def _add(flat: dict[str, Any], more: Mapping[str, Any]) -> None:
    for key, value in more.items():
        if key in flat and flat[key] != value:
            raise KvlabError(
                f"{key!r} is set twice, to {shown(flat[key])} and to {shown(value)}. Remove one."
            )
        flat[key] = value


def _unknown_setting(key: str, known: Mapping[str, Any]) -> str:
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"{key!r} is a section. Set one of: {', '.join(inside)}."
    section, dot, _ = key.partition(".")
    if dot and not any(name.startswith(f"{section}.") for name in known):
        return (
            f"{unknown('setting', key[:80], known)} For the settings of your own variant, import "
            "its module first, or pass --plugin MODULE."
        )
    if elsewhere := [name for name in known if name.endswith(f".{key}")]:
        return f"Unknown setting {key!r}. Did you mean {' or '.join(map(repr, elsewhere))}?"
    return unknown("setting", key[:80], known)


def _describe(error: ValidationError, known: Mapping[str, Any]) -> str:
    """Returns the most telling of pydantic's errors as a message that names the setting."""
    problems = error.errors()  # a setting of several types has one for each
    problem = next((x for x in problems if x["type"] == "value_error"), problems[0])
    key = ".".join(map(str, problem["loc"][:2]))
    key = key if key in known else key.partition(".")[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), KvlabError):
        field = key.rpartition(".")[2]  # a field's own check does not know its section
        return re.sub(f"^{field}(?= is )", key, str(cause)) if key in known else str(cause)
    return f"{key} = {shown(problem['input'])}: {problem['msg'].removeprefix('Value error, ')}."


def read_yaml(path: Path, kind_of: KindOf) -> dict[str, Any]:
    """Reads a YAML file of settings, and checks its format version."""
    settings = parse_yaml(read_text(path, LONGEST_CONFIG), str(path), kind_of)
    if not isinstance(settings, dict):
        raise KvlabError(f"{path} must hold settings, as 'name: value', one to a line.")
    check_version(settings.pop("format_version", 1), FORMAT_VERSION, str(path))
    return settings


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_yaml(path, _kind_of)
    if (base := settings.pop("preset", None)) is None:
        return flatten(settings)
    if str(base) not in _PRESETS:
        raise KvlabError(f"{path}: {unknown('preset', str(base)[:80], _PRESETS)}")
    return _read_settings(_PRESETS[base]) | flatten(settings)


def _scalar_kinds(section: Any, prefix: str = "") -> Iterator[tuple[str, type]]:
    """Yields the settings that hold text, with `str`, and whole numbers, with `int`."""
    for name, hint in typing.get_type_hints(section).items():
        if dataclasses.is_dataclass(hint):
            yield from _scalar_kinds(hint, f"{name}.")
        else:
            types = typed_settings.types_in(hint)
            yield from ((prefix + name, kind) for kind in (str, int) if kind in types)


def _kind_of(key: str) -> type | None:
    """Returns `str` or `int` if the setting holds text or whole numbers, a user's own included."""
    section, _, name = key.partition(".")
    kind = variant_settings.SECTIONS.get(section)
    if kind is None or name not in typed_settings.setting_names(kind):
        return _KINDS.get(key)
    types = typed_settings.types_in(typed_settings.annotation_of(kind, name))
    return next((x for x in (int, str) if x in types), None)


_KINDS = dict(_scalar_kinds(Config))
