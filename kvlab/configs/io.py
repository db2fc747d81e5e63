"""Builds configs from presets, YAML files and overrides, and converts them to plain data."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from kvlab.configs import variants
from kvlab.configs.config import Config
from kvlab.configs.fields import annotation_of, setting_names, types_in
from kvlab.configs.yaml_text import LONGEST_CONFIG, KindOf, parse_yaml, setting_name, to_yaml
from kvlab.errors import KvlabError, advice, check_version, command_flags, shown, unknown
from kvlab.io.files import as_path, write_text
from kvlab.io.records import DEEPEST
from kvlab.io.text_files import read_text

FORMAT_VERSION = 1
_PRESETS = {path.stem: path for path in (Path(__file__).parent / "presets").glob("*.yaml")}


def preset(name: str, **changes: Any) -> Config:
    """Returns a preset with changes. A dict changes part of a section: `mla={"latent": 8}`.

    Args:
        name: "tiny", "tiny-moe", "tiny-reasoner", "lrkv-128m", "lrkv-1.2b", "lrkv-6.3b",
            "lrkv-values-128m" or "kimi-linear-48b".
        changes: Any fields of `Config`.
    """
    if not isinstance(name, str) or name not in _PRESETS:
        raise KvlabError(unknown("preset", f"{name!s:.80}", _PRESETS))
    return resolve(name, changes)


def read_config(path: str | Path) -> Config:
    """Reads a config from YAML. If the file has `preset: NAME`, its settings change that preset."""
    return from_dict(_read_settings(as_path(path)), source=str(path))


def write_config(config: Config | str | Path, path: str | Path) -> None:
    """Writes every setting of a config, a preset or a YAML file, for `read_config` to read back."""
    settings = {"format_version": FORMAT_VERSION, **to_dict(resolve(config))}
    write_text(as_path(path), to_yaml(settings))


def resolve(config: Config | str | Path, changes: Mapping[str, Any] | None = None) -> Config:
    """Returns the config that a Config, preset name or YAML path gives, with `changes` applied."""
    settings = stated(config) | flatten(changes or {})
    is_file = not isinstance(config, Config) and config not in _PRESETS
    return from_dict(settings, source=str(config) if is_file else "")


def stated(config: Config | str | Path) -> dict[str, Any]:
    """Returns the settings that a preset or a YAML file states, or all of a Config's settings."""
    if isinstance(config, Config):
        return flatten(to_dict(config))
    if not isinstance(config, str | Path):
        raise KvlabError(
            f"Expected a config, a preset's name or a YAML file, not a {type(config).__name__}. "
            "For a model, pass its `config`."
        )
    if config in _PRESETS:
        return _read_settings(_PRESETS[str(config)])
    if (path := as_path(config)).suffix in (".yaml", ".yml") or path.is_file():
        return _read_settings(path)
    in_command = ["start from a trained model with --model"] if command_flags.get() else []
    remedy = advice("or give a YAML file's path", *in_command)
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
        _merge_into(flat, named)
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
    data = dataclasses.asdict(config)
    del data["variants"]
    used = map(variants.section_of, config.layer_variants)
    for section in sorted({*used, *dict(config.variants)} & variants.SECTIONS.keys()):
        data[section] = variants.values_of(config.settings_of(section))
    return to_jsonable_python(data)


def from_dict(settings: Mapping[str, Any], source: str = "") -> Config:
    """Builds and validates a config from nested or dotted settings. Errors name `source`."""
    known = setting_annotations()
    nested: dict[str, Any] = {}
    try:
        for key, value in flatten(settings).items():
            if key not in known:
                raise KvlabError(_unknown_setting(key, known))
            section, _, field = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[field] = value
        nested["variants"] = {x: nested.pop(x) for x in variants.SECTIONS if x in nested}
        return Config(**nested)
    except KvlabError as error:
        raise KvlabError(f"{source}: {error}" if source else str(error)) from None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings under dotted keys. Refuses two values for one setting."""
    if not isinstance(settings, Mapping):
        raise KvlabError(
            f'Settings must be a dict, such as {{"width": 64}}, not {shown(settings)}.'
        )
    if prefix.count(".") > DEEPEST:
        raise KvlabError(f"The settings are nested past the limit of {DEEPEST} levels.")
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        name = f"{prefix}{key}"
        _merge_into(
            flat, flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        )
    return flat


def _merge_into(flat: dict[str, Any], more: Mapping[str, Any]) -> None:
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


def setting_annotations() -> dict[str, Any]:
    """Returns the type annotation of every setting by its dotted key, users' variants included."""
    known = dict(_annotations_of(Config))
    for section, kind in variants.SECTIONS.items():
        known |= _annotations_of(kind, f"{section}.")
    del known["variants"]
    return known


@functools.cache
def _annotations_of(kind: type, prefix: str = "") -> dict[str, Any]:
    known: dict[str, Any] = {}
    for name in setting_names(kind):
        hint = annotation_of(kind, name)
        is_section = isinstance(hint, type) and dataclasses.is_dataclass(hint)
        known |= _annotations_of(hint, f"{name}.") if is_section else {prefix + name: hint}
    return known


def _kind_of(key: str) -> type | None:
    """Returns `int` if a setting holds whole numbers, `str` if it holds text, and else None."""
    types = types_in(setting_annotations().get(key))
    return next((x for x in (int, str) if x in types), None)
