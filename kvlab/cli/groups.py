"""Sets of flags that several commands take whole."""

import dataclasses
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import kvlab
from kvlab.cli import options
from kvlab.errors import KvlabError
from kvlab.io.files import local_path
from kvlab.io.records import holds_records, read_field
from kvlab.io.text_files import read_lines


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each parameter that is a dataclass into a flag for each of its fields."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        x.name: x.annotation for x in own if dataclasses.is_dataclass(x.annotation)
    }
    flags = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for x in own
        for flag in (
            inspect.signature(x.annotation).parameters.values() if x.name in groups else [x]
        )
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in dataclasses.fields(group)})
        command(**values)

    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


@dataclass
class Common:
    plugins: options.Plugins = None
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False


@dataclass
class Hosts:
    coordinator: Annotated[
        str | None, Option(help="HOST:PORT of process 0. Cloud TPU and Slurm need none.")
    ] = None
    num_processes: Annotated[int | None, Option(help="With --coordinator: how many there are.")] = (
        None
    )
    process_id: Annotated[int | None, Option(help="With --coordinator: which this is, from 0.")] = (
        None
    )

    def join(self) -> None:
        """Every process of a job computes the result, and only the first prints it."""
        from kvlab.parallel import hosts

        hosts.join_hosts(**vars(self))
        if hosts.is_joined():
            results = os.dup(1) if hosts.is_first() else os.open(os.devnull, os.O_WRONLY)
            sys.stdout = os.fdopen(results, "w")
            os.dup2(2, 1)  # the collectives' libraries print there


@dataclass
class Loading:
    tokenizer: options.Tokenizer = None
    dtype: options.Dtype = None
    revision: options.Revision = None
    add_bos_token: options.AddBosToken = None
    chat_template_arg: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Such as enable_thinking=false. Repeatable."),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Returns the flags that were given, as arguments of `kvlab.load`."""
        named = dict(vars(self))
        template = options.parse_template_arguments(named.pop("chat_template_arg"))
        named["chat_template_args"] = template
        return {name: value for name, value in named.items() if value is not None}

    def load(self, model: str, mesh: str | None = None, expert_slots: int | None = None) -> Any:
        arguments = self.arguments()
        return kvlab.load(model, **arguments, mesh=mesh, experts_on_host=expert_slots is not None)


@dataclass
class Prompts:
    prompt: Annotated[list[str] | None, Option(help="A prompt. Repeatable.")] = None
    prompts: Annotated[
        str | None, Option(help="A file with a prompt to a line, or JSONL with `prompt`.")
    ] = None

    def read(self) -> list[str]:
        texts = list(self.prompt or ())
        path = None if self.prompts is None else local_path(self.prompts, "--prompts")
        if path:
            texts += _read_prompts(path)
        if not texts:
            raise KvlabError("There is no prompt. Give --prompt TEXT, or --prompts FILE with some.")
        return texts


def _read_prompts(path: Path) -> list[str]:
    if holds_records(path):
        texts = list(read_field(path, "prompt", "Put each prompt under that name."))
    else:
        texts = [line.removesuffix("\n") for line in read_lines(path) if line.strip()]
    # Neither shows in an editor, and both change what the model continues.
    if odd := [n for n, text in enumerate(texts, start=1) if not text or text[-1] in " \t"]:
        logging.getLogger("kvlab").warning(
            "%s: %d of its prompts, first number %d, are empty or end in a space. They are used "
            "as they are.",
            *(path, len(odd), odd[0]),
        )
    return texts


@dataclass
class Sampling:
    raw: options.Raw = False
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's.")] = None
    top_k: Annotated[int | None, Option(help="Sample from the K likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from this much of the mass.")] = None
    seed: options.Seed = 0


@dataclass
class Problems:
    responses: Annotated[str | None, Option(help="JSONL with a `response` for each problem.")] = (
        None
    )
    limit: Annotated[int | None, Option(help="Take only the first problems.")] = None
    samples: Annotated[int, Option(help="Answers to each problem.")] = 1
    instruction: Annotated[
        str | None, Option(help="Follows each question. Default: a request for a boxed answer.")
    ] = None
    batch_size: Annotated[int, Option(help="Answers that decode together.")] = 16


@dataclass
class PolicySettings:
    sinks: Annotated[int | None, Option(help="First tokens that always stay.")] = None
    window: Annotated[int | None, Option(help="Latest tokens that always stay.")] = None
    by_slot: Annotated[
        bool, Option("--by-slot", help="For streaming: number positions by slot.")
    ] = False
    beyond_prompt: Annotated[
        bool, Option("--beyond-prompt", help="Add each prompt to its budget.")
    ] = False
    predictor: Annotated[str | None, Option(help="For dynts: the folder from train-dynts.")] = None
    keep_share: Annotated[
        float | None, Option(help="For dynts: the share of thoughts that stays.")
    ] = None
    answer_marker: options.AnswerMarker = None


@dataclass
class Retention(PolicySettings):
    policy: Annotated[str, Option(help="full, streaming, h2o, snapkv, rkv, dynts or your own.")] = (
        "full"
    )
    budget: Annotated[int | None, Option(help="The most tokens that a decode step attends to.")] = (
        None
    )

    def make(self) -> Any:
        from kvlab.retention import make_policy

        settings = dict(vars(self))
        return make_policy(settings.pop("policy"), **settings)


@dataclass
class Offloading:
    expert_slots: options.ExpertSlots = None
    expert_policy: Annotated[
        str | None, Option(help="lru, history, prefetch-all, early-router or expertflow.")
    ] = None
    route_predictor: options.RoutePredictor = None
