"""Groups of flags that several commands share, each declared as a dataclass."""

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
from kvlab.terminal import PrintableStream


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that each dataclass parameter becomes one flag per field."""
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
    """The flags that every command has."""

    plugins: options.Plugins = None
    json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False


@dataclass
class Hosts:
    """The flags that join this process to a multi-host job."""

    coordinator: Annotated[
        str | None,
        Option(
            help="HOST:PORT of process 0 in a multi-host job. Not needed on Cloud TPU or Slurm."
        ),
    ] = None
    num_processes: Annotated[
        int | None, Option(help="With --coordinator: the number of processes.")
    ] = None
    process_id: Annotated[
        int | None, Option(help="With --coordinator: this process's index, from 0.")
    ] = None

    def join(self) -> None:
        """Joins the multi-host job, if there is one, and silences stdout on all but process 0."""
        from kvlab.parallel import hosts

        hosts.join_hosts(**vars(self))
        if hosts.is_joined():
            results = os.dup(1) if hosts.is_first() else os.open(os.devnull, os.O_WRONLY)
            sys.stdout = PrintableStream(os.fdopen(results, "w", buffering=1))
            os.dup2(2, 1)  # the collective-communication libraries log to stdout


@dataclass
class Loading:
    """The flags that control how a model and its tokenizer are loaded."""

    tokenizer: options.Tokenizer = None
    dtype: options.Dtype = None
    revision: options.Revision = None
    add_bos_token: options.AddBosToken = None
    chat_template_arg: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE",
            help="A chat template variable, such as enable_thinking=false. Repeatable.",
        ),
    ] = None
    plain_sampling: Annotated[
        bool | None,
        Option(
            "--plain-sampling",
            help="Of the model's generation settings, keep only temperature, top-k, top-p, the "
            "repetition penalty and the stop tokens.",
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Returns the flags that were given, as arguments of `kvlab.load`."""
        named = dict(vars(self))
        template = options.parse_template_arguments(named.pop("chat_template_arg"))
        named["chat_template_args"] = template
        return {name: value for name, value in named.items() if value is not None}

    def pinned(self, model: str) -> str:
        """Returns the model's name with any revision."""
        return f"{model}@{self.revision}" if self.revision else model

    def load(self, model: str, mesh: str | None = None, experts: "Offloading | None" = None) -> Any:
        experts = experts or Offloading()
        on_host, dtype = experts.expert_slots is not None, experts.expert_dtype
        return kvlab.load(
            model, **self.arguments(), mesh=mesh, experts_on_host=on_host, expert_dtype=dtype
        )


@dataclass
class Prompts:
    """The flags that supply prompts, directly or from a file."""

    prompt: Annotated[list[str] | None, Option(help="A prompt. Repeatable.")] = None
    prompts: Annotated[
        str | None,
        Option(help="A text file with one prompt per line, or JSONL with a `prompt` field."),
    ] = None
    encoding: options.Encoding = "utf-8"

    def read(self) -> list[str]:
        texts = list(self.prompt or ())
        path = None if self.prompts is None else local_path(self.prompts, "--prompts")
        if path:
            texts += _read_prompts(path, self.encoding)
        if not texts:
            raise KvlabError("There is no prompt. Give --prompt TEXT, or --prompts FILE with some.")
        return texts


def _read_prompts(path: Path, encoding: str) -> list[str]:
    if holds_records(path):
        texts = list(
            read_field(path, "prompt", "Put each prompt under that name.", encoding=encoding)
        )
    else:
        texts = [line.removesuffix("\n") for line in read_lines(path, encoding) if line.strip()]
    # An empty prompt or a trailing space is hard to see in an editor, but changes the output.
    if odd := [n for n, text in enumerate(texts, start=1) if not text or text[-1] in " \t"]:
        logging.getLogger("kvlab").warning(
            "%s: %d of its prompts, first number %d, are empty or end in a space. They are used "
            "as they are.",
            *(path, len(odd), odd[0]),
        )
    return texts


@dataclass
class Sampling:
    """The flags that control prompt formatting and token sampling."""

    raw: options.Raw = False
    temperature: Annotated[
        float | None, Option(help="Sampling temperature; 0 is greedy. Default: the model's.")
    ] = None
    top_k: Annotated[int | None, Option(help="Sample from the K most probable tokens.")] = None
    top_p: Annotated[
        float | None,
        Option(help="Sample from the most probable tokens whose probabilities sum to P."),
    ] = None
    seed: options.Seed = 0


@dataclass
class Problems:
    """The flags that select reasoning problems and say how they are answered."""

    responses: Annotated[
        str | None,
        Option(
            help="Use these answers instead of generating: JSONL with a `response` per problem."
        ),
    ] = None
    limit: Annotated[int | None, Option(help="Use only the first N problems.")] = None
    samples: Annotated[int, Option(help="Number of answers sampled for each problem.")] = 1
    instruction: Annotated[
        str | None,
        Option(help="Text appended to each question. Default: a request for a boxed answer."),
    ] = None
    prompt_template: Annotated[
        str | None,
        Option(help="The fields that the model is shown, such as '{question}\\n{expression}'."),
    ] = None
    answer_field: Annotated[str | None, Option(help="The field that holds the answer.")] = None
    options_field: Annotated[str | None, Option(help="The field that lists the options.")] = None
    index_base: Annotated[
        int | None, Option(help="Whether answers count the options from 0 or from 1.")
    ] = None
    encoding: options.Encoding = "utf-8"
    extrapolate: options.Extrapolate = False
    batch_size: Annotated[int, Option(help="Number of answers that decode at once.")] = 16


@dataclass
class PolicySettings:
    """The flags that configure a KV cache eviction policy."""

    sinks: Annotated[
        int | None, Option(help="Number of initial tokens (attention sinks) never evicted.")
    ] = None
    window: Annotated[int | None, Option(help="Number of most recent tokens never evicted.")] = None
    by_slot: Annotated[
        bool,
        Option(
            "--by-slot",
            help="For streaming: assign positions by place in the cache, not in the text.",
        ),
    ] = False
    beyond_prompt: Annotated[
        bool, Option("--beyond-prompt", help="Add each prompt's length to the budget.")
    ] = False
    keep_prompt: Annotated[
        bool | None,
        Option(
            "--keep-prompt/--no-keep-prompt",
            help="Never evict the prompt. Default: dynts keeps it, and so do the policies "
            "compared with it.",
        ),
    ] = None
    allocation: Annotated[
        str | None,
        Option(
            help="How the budget is divided: uniform, or a capacity for each layer or KV head "
            "(layer, head). Default: the policy's own."
        ),
    ] = None
    predictor: Annotated[
        str | None,
        Option(help="The folder from train-policy for learned, or train-dynts for dynts."),
    ] = None
    keep_share: Annotated[
        float | None,
        Option(help="For dynts: the fraction of thinking tokens kept at each eviction."),
    ] = None
    answer_marker: options.AnswerMarker = None

    def given(self) -> dict[str, Any]:
        """Returns the flags that were given. The others leave the policy's defaults."""
        unset = vars(PolicySettings())
        return {name: x for name, x in vars(self).items() if x is not unset.get(name)}


@dataclass
class Retention(PolicySettings):
    """The flags that choose one eviction policy and its budget."""

    policy: Annotated[
        str,
        Option(
            help="KV cache eviction policy: full (no eviction), streaming, h2o, snapkv, rkv, "
            "tova, keydiff, expected-attention, random, learned, dynts, or one from a --plugin. "
            "Settings may follow the name, as in snapkv:pool=7,interval=4."
        ),
    ] = "full"
    budget: Annotated[
        str | None,  # the callback makes it a number
        Option(
            callback=options.parse_budget,
            metavar="NUMBER",
            help="KV cache budget: the most tokens that a decode step attends to. Below 1, that "
            "share of the prompt, the document or the perplexity window.",
        ),
    ] = None

    def make(self) -> Any:
        """Returns the eviction policy, or None for the full KV cache."""
        from kvlab.retention import make_policy

        settings = self.given()
        return make_policy(settings.pop("policy"), **settings)


@dataclass
class Offloading:
    """The flags that offload a mixture-of-experts model's experts to host memory."""

    expert_slots: options.ExpertSlots = None
    expert_policy: Annotated[
        str | None,
        Option(
            help="How offloaded experts are cached and prefetched: lru, history, prefetch-all, "
            "early-router or expertflow. Default: early-router for batches below 4, else lru."
        ),
    ] = None
    route_predictor: options.RoutePredictor = None
    expert_dtype: Annotated[
        str | None, Option(help="int8 stores and copies offloaded experts in 8 bits.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments of `generate`. The dtype is for `Loading.load`."""
        return {name: x for name, x in vars(self).items() if name != "expert_dtype"}
