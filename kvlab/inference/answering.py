"""Generates and grades answers to problems, and saves each batch so that a run can resume."""

import datetime
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.data import chat
from kvlab.data.grading import is_correct
from kvlab.data.problems import Problem
from kvlab.data.thinking import opens_thinking
from kvlab.inference.context import answer_room, attention_span, check_context, check_text_size
from kvlab.inference.engine import Engine
from kvlab.inference.prompts import encode
from kvlab.inference.requests import Request, Result
from kvlab.inference.sampling import Sampling
from kvlab.inference.text import marked_text
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.model.policies import check_policy
from kvlab.offload.expert_cache import with_expert_cache
from kvlab.offload.pool import Traffic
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
        key: x
        for key, x in own.items()
        if x != defaults.get(key) and not key.startswith(irrelevant)
    }
    settings |= io.given({"expert_dtype": model.expert_dtype})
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
    extrapolate: bool = False,
) -> list[np.ndarray]:
    """Returns each problem's prompt as token ids."""
    prompts, tokenizer = list[np.ndarray](), model.require_tokenizer()
    with progress_bar(label, len(problems), progress) as show:
        for number, problem in enumerate(problems, start=1):
            check_text_size(model, problem.prompt, f"Problem {number}", extrapolate)
            tokens = encode(model, problem.prompt, raw)
            # In a template that opens the thinking, an answer prefix stays in the user's turn.
            if problem.answer_prefix and not opens_thinking(tokenizer, tokens.tolist()):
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
) -> list[Answer]:
    """Returns `samples` graded answers to each problem that has a gold answer.

    The answers already in `path` are reused and graded again, and new ones are appended to it.
    `options` are for `generate`. A sample's random numbers do not depend on its batch.
    """
    scored = [index for index, problem in enumerate(problems) if problem.gold is not None]
    check_policy(model, policy, (len(prompts[index]) for index in scored))
    wanted = [(index, sample) for index in scored for sample in range(samples)]
    tokenizer, extrapolate = model.require_tokenizer(), options.get("extrapolate", False)
    for index in scored:
        length = len(prompts[index])
        span = attention_span(policy, length, options.get("prefill_chunk") or length)
        check_context(model, span, extrapolate, f"Problem {index + 1}")

    def is_current(row: Answer) -> bool:
        """Whether a stored answer is to today's prompt, and within the context."""
        prompt = prompts[row["problem"]]
        room = answer_room(model, policy, len(prompt), extrapolate)
        return row["prompt_tokens"] == prompt.tolist() and len(row["tokens"]) <= room

    with hosts.together():
        done = {(row["problem"], row["sample"]): row for row in files.read_log(path)}
    outdated = [key for key in wanted if key in done and not is_current(done[key])]
    replaced = [done.pop(key) for key in outdated]
    if stored := [done[key] for key in wanted if key in done]:
        with progress_bar("Grading stored answers", len(stored), progress) as show:
            for count, row in enumerate(stored, start=1):
                row["response"] = marked_text(model, row["tokens"], row["response"])
                thinking = opens_thinking(tokenizer, row["prompt_tokens"])
                row["correct"] = is_correct(problems[row["problem"]], row["response"], thinking)
                show(count)
    if hosts.is_first():
        _warn_of_answers_to_other_prompts(path.parent)
        if replaced:
            files.append_log(path.with_suffix(".outdated"), *replaced)
        files.write_log(path, done.values())  # without a line that a kill cut off
    missing = sorted(
        (key for key in wanted if key not in done), key=lambda key: len(prompts[key[0]])
    )
    with progress_bar(path.stem, len(wanted), progress) as show:
        show(len(stored))
        requests = [(prompts[index], index * _MOST_SAMPLES + sample) for index, sample in missing]
        for finished, traffic in _generate(model, requests, policy, batch_size, **options):
            keys = [missing[number] for number, _ in finished]
            for (index, sample), (_, result) in zip(keys, finished, strict=True):
                output, usage, steps, seconds, _ = result
                thinking = opens_thinking(tokenizer, prompts[index].tolist())
                response = marked_text(model, output.tokens, output.text)
                done[index, sample] = {
                    "problem": index,
                    "sample": sample,
                    "correct": is_correct(problems[index], response, thinking),
                    "response": response,
                    "finish_reason": output.finish_reason,
                    "answer_evicted": output.answer_evicted,
                    "batch_peak_cache_tokens": usage.tokens,
                    "batch_tokens_per_s": steps / seconds if seconds else None,
                    "cache_bytes": usage.cache_bytes,
                    "peak_cache_bytes": usage.peak_cache_bytes,
                    "prompt_tokens": prompts[index].tolist(),
                    "tokens": output.tokens,
                    "kept_share": output.kept_share if (index, sample) == wanted[0] else None,
                }
            if traffic:
                done[keys[0]]["batch_experts"] = vars(traffic)
            if hosts.is_first():
                files.append_log(path, *(done[key] for key in keys))
            right = [done[key]["correct"] for key in wanted if key in done]
            is_due = len(right) % batch_size < len(keys) or len(right) == len(wanted)
            show(len(right), f"{sum(right)} right" if is_due else None)  # a line for each batch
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


def _generate(
    model: Decoder,
    prompts: Sequence[tuple[np.ndarray, int]],
    policy: Policy | None,
    batch_size: int,
    *,
    max_new_tokens: int,
    extrapolate: bool = False,
    seed: int = 0,
    cache_dtype: str | None = None,
    prefill_chunk: int | None = None,
    expert_slots: int | None = None,
    expert_policy: Any = None,
    route_predictor: Any = None,
    **sampling: Any,
) -> Iterator[tuple[list[tuple[int, Result]], Traffic | None]]:
    """Continues each (prompt, stream), and yields answers as they end, for saving."""
    engine = Engine.of(
        model,
        policy=policy,
        cache_dtype=cache_dtype,
        batch_size=min(batch_size, max(len(prompts), 1)),
        prefill_chunk=prefill_chunk,
        extrapolate=extrapolate,
        expert_slots=expert_slots,
        expert_policy=expert_policy,
        route_predictor=route_predictor,
    )
    choices = Sampling(seed=seed, **sampling)
    requests = {
        Request(x, max_new_tokens, choices, stream): n for n, (x, stream) in enumerate(prompts)
    }
    if not engine.experts:
        engine.submit(*requests)
        yield from (([(requests[x.request], x.result)], None) for x in engine.run() if x.result)
        return
    # Each batch starts with no expert on the device, so that a resumed run has the same traffic.
    size, waiting = engine.experts.rows_at_once(engine.batch_size or 1), [*requests]
    for first in range(0, len(waiting), size):
        _, experts = with_expert_cache(model, None, expert_slots, expert_policy, route_predictor)
        assert experts is not None
        (engine := replace(engine, experts=experts)).submit(*waiting[first : first + size])
        yield [(requests[x.request], x.result) for x in engine.run() if x.result], experts.traffic
