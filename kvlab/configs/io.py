"""Configs from presets, YAML and overrides, and back to plain data."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from kvlab.configs.config import Config
from kvlab.errors import KvlabError, check_version, unknown
from kvlab.files import write_text
from kvlab.records import field_name
from kvlab.text_files import read_text

FORMAT_VERSION = 1
_PRESETS = {path.stem: path for path in (Path(__file__).parent / "presets").glob("*.yaml")}
_ADAPTER = TypeAdapter(Config)


def preset(name: str, **changes: Any) -> Config:
    """A named config. A dict changes part of a section: `lrkv={"key_rank": 4}`."""
    if name not in _PRESETS:
        raise KvlabError(unknown("preset", name, _PRESETS))
    return resolve(name, changes)


def read_config(path: str | Path) -> Config:
    """Reads a YAML file. With `preset: NAME` in it, the rest changes that preset."""
    return from_dict(_read_settings(Path(path)), source=str(path))


def write_config(config: Config, path: str | Path) -> None:
    settings = {"format_version": FORMAT_VERSION, **to_dict(config)}
    write_text(Path(path), yaml.safe_dump(settings, sort_keys=False))


def resolve(config: Config | str | Path, changes: Mapping[str, Any] | None = None) -> Config:
    """A config, preset name or YAML path, with changes that are checked all together."""
    source = "" if isinstance(config, Config) or config in _PRESETS else str(config)
    return from_dict(stated(config) | flatten(changes or {}), source)


def stated(config: Config | str | Path) -> dict[str, Any]:
    """The settings that a preset or a YAML file states, or all of a config's."""
    if isinstance(config, Config):
        return flatten(to_dict(config))
    if not isinstance(config, str | Path):
        raise KvlabError(
            f"Expected a config, a preset's name or a YAML file, not a {type(config).__name__}. "
            "To train on from a model, pass it as `model=`."
        )
    if config in _PRESETS:
        return _read_settings(_PRESETS[str(config)])
    if (path := Path(config)).is_file() or path.suffix in (".yaml", ".yml"):
        return _read_settings(path)
    raise KvlabError(
        f"{unknown('preset', str(config), _PRESETS)} Or give a YAML file's path, or start from "
        "a trained model with --model."
    )


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the optional arguments that were left at None."""
    return {key: value for key, value in settings.items() if value is not None}


def combine(settings: Mapping[str, Any] | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Joins `settings` and the named arguments that were given. They must not disagree."""
    flat, named = flatten(settings or {}), given(arguments)
    for key in flat.keys() & named.keys():
        if flat[key] != named[key]:
            raise KvlabError(
                f"{key!r} is set twice, to {flat[key]!r} and to {named[key]!r}. Remove one."
            )
    return flat | named


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads KEY=VALUE strings, whose values are YAML."""
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (equals and value.strip()):
            raise KvlabError(f"--set takes KEY=VALUE, such as num_layers=2, not {assignment!r}.")
        changes[key.strip()] = _parse_yaml(value, f"--set {key}")
    return changes


def to_dict(config: Config) -> dict[str, Any]:
    return _ADAPTER.dump_python(config, mode="json")


def from_dict(settings: Mapping[str, Any], source: str = "") -> Config:
    prefix = f"{source}: " if source else ""
    known = flatten(to_dict(Config()))
    nested: dict[str, Any] = {}
    for key, value in flatten(settings).items():
        if key not in known:
            raise KvlabError(prefix + _unknown_setting(key, known))
        section, _, field = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    try:
        return _ADAPTER.validate_python(nested)
    except ValidationError as error:
        raise KvlabError(prefix + _describe(error, known)) from None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _unknown_setting(key: str, known: Mapping[str, Any]) -> str:
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"{key!r} is a section. Set one of: {', '.join(inside)}."
    if elsewhere := [name for name in known if name.endswith(f".{key}")]:
        return f"Unknown setting {key!r}. Did you mean {' or '.join(map(repr, elsewhere))}?"
    return unknown("setting", key, known)


def _describe(error: ValidationError, known: Mapping[str, Any]) -> str:
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), KvlabError):
        return str(cause)
    key = ".".join(map(str, problem["loc"][:2]))
    key = key if key in known else str(problem["loc"][0])
    return f"{key} = {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}."


def read_yaml(path: Path) -> dict[str, Any]:
    settings = _parse_yaml(read_text(path), str(path))
    if not isinstance(settings, dict):
        raise KvlabError(f"{path} must hold settings, such as 'preset: tiny', one to a line.")
    check_version(settings.pop("format_version", 1), FORMAT_VERSION, str(path))
    return settings


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_yaml(path)
    if (base := settings.pop("preset", None)) is None:
        return flatten(settings)
    if str(base) not in _PRESETS:
        raise KvlabError(f"{path}: {unknown('preset', str(base), _PRESETS)}")
    return _read_settings(_PRESETS[base]) | flatten(settings)


class _Loader(yaml.SafeLoader):
    """Takes a key in any case. Refuses a repeated one, of which YAML would keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen: list[Any] = []
        for key, _ in node.value:
            if isinstance(key.value, str):
                key.value = field_name(key.value)
            if key.value in seen:
                problem = f"{key.value!r} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise KvlabError(f"{place}: {getattr(error, 'problem', error)}. Correct it.") from None
