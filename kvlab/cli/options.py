"""Flags that mean the same in every command."""

import importlib
import os
import sys
from typing import Annotated, Any

from typer import Option

from kvlab.errors import KvlabError


def _import_plugins(modules: list[str] | None) -> None:
    for module in modules or ():
        # An installed command does not look in the working folder, where a user's file lies.
        folder, name = os.path.split(module.removesuffix(".py"))
        sys.path.append(folder or ".")
        try:
            importlib.import_module(name)
        except (ModuleNotFoundError, ValueError) as error:
            raise KvlabError(
                f"Cannot import the plugin {module!r}: {error}. Give a module's name or a .py file."
            ) from error


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    from kvlab.configs.io import parse_overrides

    return parse_overrides(assignments or ())


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Every process of a job computes the result, and only the first prints it."""
    from kvlab import hosts

    hosts.join_hosts(coordinator, num_processes, process_id)
    if hosts.is_joined():
        results = os.dup(1) if hosts.is_first() else os.open(os.devnull, os.O_WRONLY)
        sys.stdout = os.fdopen(results, "w")
        os.dup2(2, 1)  # the collectives' libraries print there


Attention = Annotated[str | None, Option(help="A variant or a hybrid, such as mla.")]
BatchSize = Annotated[int | None, Option(help="Rows in a batch.")]
Data = Annotated[
    str | None,
    Option(help="A text or JSONL file, a folder, a glob or tfds:NAME. Default: Python's source."),
]
Dtype = Annotated[
    str | None, Option(help="float32 or bfloat16. Default: float32 on a CPU, else bfloat16.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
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
Coordinator = Annotated[
    str | None, Option(help="HOST:PORT of process 0. Cloud TPU and Slurm need none.")
]
NumProcesses = Annotated[int | None, Option(help="With --coordinator: how many there are.")]
ProcessId = Annotated[int | None, Option(help="With --coordinator: which this is, from 0.")]
DataDir = Annotated[str | None, Option(help="The folder of prepared TFDS datasets.")]
Policy = Annotated[str, Option(help="full, streaming, h2o, snapkv, rkv, dynts or your own.")]
Budget = Annotated[int | None, Option(help="The most tokens that a decode step attends to.")]
Sinks = Annotated[int | None, Option(help="First tokens that always stay.")]
Window = Annotated[int | None, Option(help="Latest tokens that always stay.")]
BySlot = Annotated[bool, Option("--by-slot", help="For streaming: number positions by slot.")]
BeyondPrompt = Annotated[bool, Option("--beyond-prompt", help="Add each prompt to its budget.")]
Predictor = Annotated[str | None, Option(help="For dynts: the folder from train-dynts.")]
KeepShare = Annotated[float | None, Option(help="For dynts: the share of thoughts that stays.")]
AnswerMarker = Annotated[str | None, Option(help="The text at which an answer starts.")]
Raw = Annotated[bool, Option("--raw", help="Do not apply the chat template.")]
MaxNewTokens = Annotated[int, Option(help="The most tokens for each prompt.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Default: the model's.")]
TopK = Annotated[int | None, Option(help="Sample from the K likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from this much of the mass.")]
PrefillChunk = Annotated[int | None, Option(help="Read prompts in pieces this long.")]
Rows = Annotated[int, Option(help="Answers that decode together.")]
Limit = Annotated[int | None, Option(help="Take only the first problems.")]
Samples = Annotated[int, Option(help="Answers to each problem.")]
Responses = Annotated[str | None, Option(help="JSONL with a `response` for each problem.")]
Instruction = Annotated[
    str | None, Option(help="Follows each question. Default: a request for a boxed answer.")
]
