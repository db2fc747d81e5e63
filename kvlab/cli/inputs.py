"""Turns flags into what the library's functions take: a model, a policy, prompts and a job."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import kvlab
from kvlab.cli import flags
from kvlab.cli.command import Values
from kvlab.errors import KvlabError, PrintableStream
from kvlab.io.files import local_path
from kvlab.io.records import holds_records, read_field
from kvlab.io.text_files import read_lines, read_text


def join_hosts(values: Values) -> None:
    """Joins the multi-host job, if there is one, and silences stdout on all but process 0."""
    from kvlab.parallel import hosts

    hosts.join_hosts(**values.take(*flags.HOSTS))
    if hosts.is_joined():
        results = os.dup(1) if hosts.is_first() else os.open(os.devnull, os.O_WRONLY)
        sys.stdout = PrintableStream(os.fdopen(results, "w", buffering=1))
        os.dup2(2, 1)  # the collective-communication libraries log to stdout


def load_model(values: Values, **changes: Any) -> Any:
    """Loads --model as the flags say, or None without one. `changes` are for `kvlab.load`."""
    values.take(flags.MODEL)
    options = values.take(*flags.LOADING, flags.MESH, flags.EXPERT_DTYPE)
    options["experts_on_host"] = getattr(values, "expert_slots", None) is not None
    options |= {"source": values.model} | changes
    return None if options["source"] is None else kvlab.load(**options)


def model_name(values: Values) -> str | None:
    """Returns --model with any --revision, as reports show it."""
    return f"{values.model}@{values.revision}" if values.model and values.revision else values.model


def eviction_policy(values: Values) -> Any:
    """Returns the eviction policy, or None for the full KV cache."""
    from kvlab.retention import make_policy

    values.take(flags.POLICY)
    return make_policy(values.policy, **values.take(flags.BUDGET, *flags.POLICY_SETTINGS))


def read_prompts(
    prompt: Sequence[str] = (), prompts: str | None = None, encoding: str = "utf-8"
) -> list[str]:
    """Returns each --prompt, and then those in the file --prompts."""
    texts = list(prompt)
    if prompts is not None:
        texts += _prompts_in(local_path(prompts, "--prompts"), encoding)
    if not texts:
        raise KvlabError("There is no prompt. Give --prompt TEXT, or --prompts FILE with some.")
    return texts


def _prompts_in(path: Path, encoding: str) -> list[str]:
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


def read_document(location: str, encoding: str) -> str:
    """Returns the text of --document, and refuses a file that is too large unread."""
    from kvlab.inference.context import MAX_TEXT_BYTES

    path = local_path(location, "--document")
    # No encoding takes more than four times the bytes of UTF-8.
    if path.is_file() and (size := path.stat().st_size) > 4 * MAX_TEXT_BYTES:
        raise KvlabError(
            f"{path} has {size:,} bytes, and a document may have {MAX_TEXT_BYTES:,}. "
            "Use a part of it."
        )
    return read_text(path, encoding=encoding)
