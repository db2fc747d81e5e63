"""Parsers of flags' values."""

import contextlib
import re
from pathlib import Path
from typing import Any

from typer import Context

from kvlab.configs.limits import check_limit, has_limit
from kvlab.errors import KvlabError, shown, unknown
from kvlab.io.files import as_path
from kvlab.io.records import field_name, parse_json

_OTHER_COUNTS = ("seed", "limit", "process_id", "format_version")  # counts without a limit
_LITERALS = {"true": True, "false": False, "null": None, "none": None}
_JSON = re.compile(r'["\[{].*|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?', re.DOTALL)


def one_or_several(values: list[str]) -> str | list[str]:
    """Returns a repeatable flag's only value by itself, as a Python caller would pass it."""
    return values[0] if len(values) == 1 else values


def parse_settings(assignments: list[str] | None, config: str | None = None) -> dict[str, Any]:
    """Parses the --set assignments, and checks the counts in them and in `config`.

    Checking here reports a mistake before the slow import of JAX.
    """
    from kvlab.configs import io

    settings = io.parse_overrides(assignments or ())
    for key, value in ((io.stated(config) if config else {}) | settings).items():
        for count in value if isinstance(value, list) else [value]:
            if isinstance(count, int) or (isinstance(count, float) and has_limit(key)):
                check_limit(key, count)
    return settings


def parse_template_arguments(assignments: list[str]) -> dict[str, Any]:
    """Parses KEY=VALUE strings. A value that looks like JSON is read as JSON, any other as text."""
    arguments: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (equals and key.isidentifier()):
            raise KvlabError(
                "--chat-template-arg takes KEY=VALUE, such as enable_thinking=false, not "
                f"{shown(assignment)}."
            )
        if key in arguments:
            raise KvlabError(f"{key!r} is set twice with --chat-template-arg. Remove one.")
        if text.lower() in ("yes", "no", "on", "off"):  # a template would take any text as true
            raise KvlabError(
                f"--chat-template-arg {key}={text} is ambiguous. Write true or false, or "
                f"""'{key}="{text}"' for the text."""
            )
        if text.lower() in _LITERALS:
            arguments[key] = _LITERALS[text.lower()]
        elif _JSON.fullmatch(text):
            arguments[key] = parse_json(text, Path(f"--chat-template-arg {key}"))
        else:
            arguments[key] = assignment.partition("=")[2]
    return arguments


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def parse_numbers(flag: str, text: str) -> list[int]:
    """Parses comma-separated integers, and refuses thousands separators such as 1,024."""
    if not all(number.isdecimal() and len(number) <= 100 for number in parse_names(text)):
        raise KvlabError(f"{flag} takes numbers such as 128,256, not {shown(text)}.")
    _refuse_thousands_separator(flag, text)
    numbers = [int(number) for number in parse_names(text)]
    check_limit(flag, max(numbers))
    return numbers


def parse_budget(text: str) -> float:
    """Parses a budget: a whole number of tokens, or a share between 0 and 1."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    try:
        tokens = int(text)
    except ValueError:
        raise KvlabError(
            "--budget takes numbers of tokens such as 128, or shares below 1 such as 0.25, not "
            f"{shown(text)}."
        ) from None
    check_limit("--budget", tokens)
    return tokens


def parse_budgets(text: str) -> list[float]:
    """Parses comma-separated budgets, and refuses thousands separators such as 1,024."""
    _refuse_thousands_separator("--budget", text)
    return [parse_budget(x) for x in parse_names(text)]


def parse_floats(flag: str, text: str) -> list[float]:
    _refuse_thousands_separator(flag, text)
    try:
        return [float(number) for number in parse_names(text)]
    except ValueError:
        raise KvlabError(f"{flag} takes numbers such as 2,4,8, not {shown(text)}.") from None


def _refuse_thousands_separator(flag: str, text: str) -> None:
    if re.search(r"\d,0\d\d\b", text):
        raise KvlabError(f"{flag} {text}: commas separate numbers. Write each one without any.")


def read_defaults(context: Context, path: str | None) -> None:
    """Reads a YAML file of flags, and makes its values the command's defaults."""
    if path is None:
        return
    from kvlab.configs.io import read_yaml

    known = {
        field_name(name.lstrip("-")): flag
        for flag in context.command.params
        for name in (str(flag.name), *flag.opts)
    }
    stated = read_yaml(as_path(path), lambda x: int if has_limit(x) or x in _OTHER_COUNTS else str)
    defaults: dict[str, Any] = {}
    for key, value in stated.items():
        if key not in known:
            raise KvlabError(f"{path}: {unknown('flag', key[:80], known)}")
        name, values = str(known[key].name), value if isinstance(value, list) else [value]
        if name in defaults:
            raise KvlabError(f"{path}: {key!r} is set twice. Remove one.")
        if value is None:
            continue
        takes_several = known[key].multiple or name in ("policy", "budget")
        is_nested = any(isinstance(x, list | dict | None) for x in values)
        if is_nested or (values is value and not takes_several):
            expected = "one value, or a list of values" if takes_several else "one value"
            raise KvlabError(f"{path}: {key} takes {expected}. Put text with brackets in quotes.")
        values = [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in values]
        defaults[name] = values if known[key].multiple else ",".join(values)
    context.default_map = defaults
