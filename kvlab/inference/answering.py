"""Generates and grades answers to problems, and saves each batch so that a run can resume."""

import datetime
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.data import chat
from kvlab.data.grading import END_OF_THINKING, START_OF_THINKING, is_correct
from kvlab.data.problems import Problem
from kvlab.inference import budgeted
from kvlab.inference.generation import generate
from kvlab.inference.prompts import encode
from kvlab.inference.text import Output
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.report.progress import progress_bar
from kvlab.retention import Policy

Answer = dict[str, Any]
_MOST_SAMPLES = 1 << 10


def model_identity(model: Decoder) -> dict[str, Any]:
    """Returns the weights' hash, the tokenizer's hash and the settings that decide the answers.

    Settings at their defaults are left out, so that adding a setting changes no stored identity.
    """
    defaults, own = (io.flatten(io.to_dict(config)) for config in (Config(), model.config))
    irrelevant = ("train.", "data.", "dtype", "context")
    settings = {
        key: x for key, x in own.items() if x != defaults[key] and not key.startswith(irrelevant)
    }
    tokenizer = files.digest(model.require_tokenizer().identity())
    return {"model": model.fingerprint(), "dtype": model.dtype, "tokenizer": tokenizer, **settings}


def first_day(folder: Path) -> AbstractContextManager[None]:
    """Returns a context in which chat templates see the date on which the run was started."""
    path = folder / "date.txt"
    with hosts.together():
        if hosts.is_first() and not path.exists():
            files.write_text(path, datetime.datetime.now().isoformat(timespec="seconds"))
    return chat.dated(datetime.datetime.fromisoformat(path.read_text().strip()))


def encode_problems(
    model: Decoder,
    problems: Sequence[Problem],
    raw: bool,
    progress: bool,
    label: str = "Tokenising",
) -> list[np.ndarray]:
    """Returns each problem's prompt as token ids."""
    prompts = []
    with progress_bar(label, len(problems), progress) as show:
        for problem in problems:
            tokens = encode(model, problem.prompt, raw)
            # In a template that opens the thinking, an answer prefix stays in the user's turn.
            if problem.answer_prefix and not _opens_thinking(model, tokens.tolist()):
                tokens = encode(model, problem.prompt, raw, problem.answer_prefix)
            prompts.append(tokens)
            show(len(prompts))
    return prompts


def answer_problems(
    model: Decoder,
    problems: Sequence[Problem],
    prompts: Sequence[np.ndarray],
    path: Path,
    *,
    samples: int,
    batch_size: int,
    policy: Policy | None,
    options: Mapping[str, Any],
    progress: bool,
    rows_at_once: int | None = None,
) -> list[Answer]:
    """Returns `samples` graded answers to each problem that has a gold answer.

    The answers already in `path` are reused and graded again, and new ones are appended to it.
    `options` are for `generate`. A sample's random numbers do not depend on its batch.
    """
    scored = [index for index, problem in enumerate(problems) if problem.gold is not None]
    budgeted.check_policy(model, policy, (len(prompts[index]) for index in scored))
    wanted = [(index, sample) for index in scored for sample in range(samples)]
    with hosts.together():
        done = {(row["problem"], row["sample"]): row for row in files.read_log(path)}
    if stored := [done[key] for key in wanted if key in done]:
        with progress_bar("Grading stored answers", len(stored), progress) as show:
            for count, row in enumerate(stored, start=1):
                thinking = _opens_thinking(model, row["prompt_tokens"])
                row["correct"] = is_correct(problems[row["problem"]], row["response"], thinking)
                show(count)
    if hosts.is_first():
        _warn_of_answers_to_other_prompts(path.parent)
        files.write_log(path, done.values())  # without a line that a kill cut off
    missing = sorted(
        (key for key in wanted if key not in done), key=lambda key: len(prompts[key[0]])
    )
    size = rows_at_once or batch_size
    with progress_bar(path.stem, len(wanted), progress) as show:
        show(len(stored))
        for first in range(0, len(missing), size):
            keys = missing[first : first + size]
            result = generate(
                model,
                [prompts[index] for index, _ in keys],
                policy=policy,
                batch_size=batch_size,
                streams=[index * _MOST_SAMPLES + sample for index, sample in keys],
                **options,
            )
            for (index, sample), output in zip(keys, result.outputs, strict=True):
                thinking = _opens_thinking(model, prompts[index].tolist())
                response = _with_thinking_tags(model, output)
                done[index, sample] = {
                    "problem": index,
                    "sample": sample,
                    "correct": is_correct(problems[index], response, thinking),
                    "response": response,
                    "finish_reason": output.finish_reason,
                    "answer_evicted": output.answer_evicted,
                    "batch_peak_cache_tokens": result.peak_cache_tokens,
                    "batch_tokens_per_s": result.decode_tokens_per_s,
                    "prompt_tokens": prompts[index].tolist(),
                    "tokens": output.tokens,
                    "kept_share": output.kept_share if (index, sample) == wanted[0] else None,
                }
            if result.experts:
                done[keys[0]]["batch_experts"] = vars(result.experts)
            if hosts.is_first():
                files.append_log(path, *(done[key] for key in keys))
            right = [done[key]["correct"] for key in wanted if key in done]
            show(len(right), f"{sum(right)} right")
    return [done[key] for key in wanted]


def _warn_of_answers_to_other_prompts(folder: Path) -> None:
    """Warns if a new folder of answers, NAME-DIGEST, has a sibling with another digest."""
    if not (named := re.fullmatch(r"(.+-)[0-9a-f]{8}", folder.name)) or files.entries(folder):
        return
    sibling = re.compile(re.escape(named[1]) + "[0-9a-f]{8}")
    if others := [x for x in files.entries(folder.parent) if sibling.fullmatch(x.name)]:
        logging.getLogger("kvlab").warning(
            f"{others[0]} holds answers to other prompts or gold answers from a file of this name. "
            "The file, the instruction or the way kvlab reads it has changed, so the problems "
            f"are answered again, in {folder}."
        )


def _opens_thinking(model: Decoder, prompt: list[int]) -> bool:
    """Returns whether a prompt ends inside a <think> block."""
    ending = "".join(map(model.require_tokenizer().token_text, prompt[-12:]))
    return START_OF_THINKING in ending.rpartition(END_OF_THINKING)[2]


def _with_thinking_tags(model: Decoder, output: Output) -> str:
    """Returns the output's text with <think> and </think>, which decoding drops if special."""
    tokenizer, pieces, start = model.require_tokenizer(), [], 0
    tokens = output.tokens[:-1] if output.finish_reason == "stop" else output.tokens
    for index, token in enumerate(tokens):
        tag = tokenizer.token_text(token)
        if tag in (START_OF_THINKING, END_OF_THINKING) and not tokenizer.decode([token]):
            pieces += [tokenizer.decode(tokens[start:index]), tag]
            start = index + 1
    return "".join([*pieces, tokenizer.decode(tokens[start:])]) if pieces else output.text or ""
