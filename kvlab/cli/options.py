"""Flags that mean the same in every command, and the parsers of their values."""

import contextlib
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.configs.limits import check_limit, has_limit, shown
from kvlab.configs.plugins import import_plugins
from kvlab.errors import KvlabError
from kvlab.io.records import parse_json
from kvlab.io.text_files import check_encoding

_LITERALS = {"true": True, "false": False, "null": None, "none": None}
_JSON = re.compile(r'["\[{].*|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?', re.DOTALL)


def _import_plugins(modules: list[str] | None) -> list[str] | None:
    import_plugins(modules)
    return modules


def one_or_several(values: list[str] | None) -> Any:
    """Returns a repeatable flag's only value by itself, as a Python caller would pass it."""
    return values[0] if values and len(values) == 1 else values or None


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


def parse_template_arguments(assignments: list[str] | None) -> dict[str, Any] | None:
    """Parses KEY=VALUE strings. A value that looks like JSON is read as JSON, any other as text."""
    arguments: dict[str, Any] = {}
    for assignment in assignments or ():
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
    return arguments or None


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


def parse_budget(text: str | None) -> float | None:
    """Parses a budget: a whole number of tokens, or a share between 0 and 1."""
    if text is None:
        return None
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
    return [x for x in map(parse_budget, parse_names(text)) if x is not None]


def parse_floats(flag: str, text: str) -> list[float]:
    _refuse_thousands_separator(flag, text)
    try:
        return [float(number) for number in parse_names(text)]
    except ValueError:
        raise KvlabError(f"{flag} takes numbers such as 2,4,8, not {shown(text)}.") from None


def _refuse_thousands_separator(flag: str, text: str) -> None:
    if re.search(r"\d,0\d\d\b", text):
        raise KvlabError(f"{flag} {text}: commas separate numbers. Write each one without any.")


Attention = Annotated[str | None, Option(help="An attention variant or hybrid, such as mla.")]
BatchSize = Annotated[int | None, Option(help="Number of sequences in a batch.")]
CacheDtype = Annotated[
    str | None,
    Option(
        callback=check_cache_dtype,
        help="Store the KV cache as int8, k8v4, int4 or bfloat16. Default: the model's dtype.",
    ),
]
DATA_HELP = "A text, JSONL, CSV or Parquet file, a folder, a glob or tfds:NAME. Repeatable."
Data = Annotated[list[str] | None, Option(help=f"{DATA_HELP} Default: Python's standard library.")]
Dtype = Annotated[
    str | None,
    Option(
        help="float32 or bfloat16. Default: bfloat16 on a device with bf16 units, else float32."
    ),
]
ENCODING_HELP = "The encoding of text files without a byte-order mark, such as cp1252."
Encoding = Annotated[str, Option(callback=check_encoding, help=ENCODING_HELP)]
Extrapolate = Annotated[
    bool,
    Option(
        "--extrapolate", help="Go past the context that the model states, at a loss of quality."
    ),
]
Model = Annotated[
    str, Option(help="A Hugging Face Hub name or checkpoint folder, or a kvlab run folder.")
]
Plugins = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="MODULE",
        callback=_import_plugins,
        help="Import a module that registers attention variants or eviction policies. Repeatable.",
    ),
]
Raw = Annotated[bool, Option("--raw", help="Do not apply the chat template.")]
Seed = Annotated[int, Option(help="The random seed.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a config setting. Repeatable."),
]
Steps = Annotated[int | None, Option(help="Number of optimiser steps.")]
Tokenizer = Annotated[
    str | None,
    Option(help="A tokenizer to replace the model's: a Hub name, folder or tokenizer.json."),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub model.")]
AddBosToken = Annotated[
    bool | None,
    Option(
        "--add-bos-token/--no-add-bos-token",
        help="Whether text starts with the BOS token. Default: as the tokenizer does.",
    ),
]
Mesh = Annotated[
    str | None,
    Option(
        help="Device mesh, as sizes of the axes data, fsdp, expert, context and tensor. For "
        "example: data=2,fsdp=4."
    ),
]
DataDir = Annotated[str | None, Option(help="The folder of prepared TFDS datasets.")]
TextField = Annotated[str, Option(help="The field of each record that holds the text.")]
AnswerMarker = Annotated[
    str | None, Option(help="The text that separates the thinking from the answer.")
]
MaxNewTokens = Annotated[int, Option(help="Maximum number of tokens to generate per prompt.")]
RepetitionPenalty = Annotated[
    float | None, Option(help="Penalty on tokens that already occurred. 1 disables it.")
]
PrefillChunk = Annotated[
    int | None, Option(help="Prefill prompts in chunks of this many tokens, to save memory.")
]
ExpertSlots = Annotated[
    int | None,
    Option(help="Offload experts to host memory, and cache this many per layer on the device."),
]
RoutePredictor = Annotated[
    str | None, Option(help="The route predictor's folder, from train-routes.")
]
