"""Flags that mean the same in every command."""

import importlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvlab.errors import KvlabError


def _import_plugins(modules: list[str] | None) -> None:
    for module in modules or ():
        # An installed command does not look in the working folder, where a user's file lies.
        folder, name = os.path.split(module.removesuffix(".py"))
        sys.path.append(str(Path(folder).resolve()))
        try:
            importlib.import_module(name)
        except (ModuleNotFoundError, ValueError) as error:
            raise KvlabError(
                f"Cannot import the plugin {module!r}: {error}. Give a module's name or a .py file."
            ) from error


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    from kvlab.configs.io import parse_overrides

    return parse_overrides(assignments or ())


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def parse_numbers(flag: str, text: str) -> list[int]:
    if not all(number.isdecimal() for number in parse_names(text)):
        raise KvlabError(f"{flag} takes numbers such as 128,256, not {text!r}.")
    return [int(number) for number in parse_names(text)]


Attention = Annotated[str | None, Option(help="A variant or a hybrid, such as mla.")]
BatchSize = Annotated[int | None, Option(help="Rows in a batch.")]
Data = Annotated[
    str | None,
    Option(help="A text or JSONL file, a folder, a glob or tfds:NAME. Default: Python's source."),
]
Dtype = Annotated[
    str | None, Option(help="float32 or bfloat16. Default: float32 on a CPU, else bfloat16.")
]
Model = Annotated[
    str, Option(help="A Hugging Face name, a folder in that format, or a run folder.")
]
Plugins = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="MODULE",
        callback=_import_plugins,
        help="Import a module with your own variants or policies. Repeatable.",
    ),
]
Raw = Annotated[bool, Option("--raw", help="Do not apply the chat template.")]
Seed = Annotated[int, Option(help="The random seed.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting of the config. Repeatable."),
]
Steps = Annotated[int | None, Option(help="Optimiser steps.")]
Tokenizer = Annotated[
    str | None, Option(help="A hub name, folder or tokenizer.json, instead of the model's own.")
]
Mesh = Annotated[str | None, Option(help="Sizes of data, fsdp, expert and tensor: data=2,fsdp=4.")]
DataDir = Annotated[str | None, Option(help="The folder of prepared TFDS datasets.")]
TextField = Annotated[str, Option(help="Of JSONL and TFDS records.")]
AnswerMarker = Annotated[str | None, Option(help="The text at which an answer starts.")]
MaxNewTokens = Annotated[int, Option(help="The most tokens for each prompt.")]
PrefillChunk = Annotated[int | None, Option(help="Read prompts in pieces this long.")]
ExpertSlots = Annotated[
    int | None, Option(help="Keep the experts on the host, and this many a layer on the device.")
]
RoutePredictor = Annotated[str | None, Option(help="The folder from train-routes.")]
