"""`recall`: measures in-context recall against sequence length, on synthetic tasks."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvlab.configs import io
from kvlab.configs.fields import check_count, check_seed
from kvlab.configs.limits import check_limit
from kvlab.configs.sections import DataConfig
from kvlab.data import recall as token_tasks
from kvlab.data import ruler
from kvlab.data.ruler import Haystack
from kvlab.data.sources import find_source
from kvlab.errors import KvlabError, unknown
from kvlab.eval.recall_prompts import RecallPrompt, answer_prompts, make_prompt
from kvlab.eval.windows import check_window
from kvlab.inference.engine import Engine
from kvlab.inference.requests import CacheUsage
from kvlab.inference.scoring import score_tokens
from kvlab.model.cache_spec import check_policy
from kvlab.model.decoder import Decoder
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention import Policy
from kvlab.retention.budgets import for_length
from kvlab.retention.by_name import describe

_BATCHES_AT_ONCE = 8  # of text prompts, so that the engine can refill a row that ends early


class _TokenPrompt(NamedTuple):
    """An example of a task in token ids, split just before its first answer."""

    tokens: np.ndarray
    continuation: np.ndarray
    is_answer: np.ndarray  # of each token in the continuation


@dataclass(frozen=True)
class Recall(display.Shown):
    """The result of `recall`: accuracy and its standard error at each sequence length."""

    task: str
    accuracy: dict[int, float]  # by length: the mean share of an example's answers that are right
    standard_error: dict[int, float | None]  # over the examples
    samples: int
    experts: Traffic | None = None  # with `expert_slots`
    cache_bytes: int = 0  # that the longest sequence needed at its peak, without padding
    peak_cache_bytes: int = 0  # allocated for a whole batch
    policy: str = "full"
    budget: float | None = None
    policy_settings: dict[str, Any] = field(default_factory=dict)
    query_agnostic: bool = False  # whether the context was compressed before the question was read
    haystack: str | None = None  # the user's text, if that was the filler
    cache_dtype: str | None = None  # None: the model's own
    host_cache_bytes: int = 0  # of the longest sequence's full cache, if that was on the host


def check_task(task: str) -> None:
    if task not in (known := [*token_tasks.TASKS, *ruler.TASKS]):
        raise KvlabError(unknown("task", str(task), known))


def recall(
    model: Decoder | str | Path,
    task: str,
    lengths: int | Sequence[int],
    *,
    policy: Policy | None = None,
    cache_dtype: str | None = None,
    query_agnostic: bool = False,
    haystack: str | Path | None = None,
    text_field: str = "text",
    encoding: str = "utf-8",
    samples: int = 64,
    raw: bool = False,
    extrapolate: bool = False,
    prefill_chunk: int | None = None,
    seed: int = 0,
    batch_size: int = 8,
    expert_slots: int | None = None,
    expert_policy: str | ExpertPolicy | None = None,
    route_predictor: RoutePredictor | str | Path | None = None,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> Recall:
    """Measures accuracy on `samples` examples per length, the same for every model and policy.

    A text task's answer is started for the model, so a reasoning model does not think. "quote"
    scores the share of words before the first error.

    Args:
        task: "mqar", "palindrome" or "stack", for a model trained on "generated:TASK". Or, for one
            that reads text, "needle", "needle-multikey", "needle-multivalue", "needle-multiquery",
            "needles-only", "needles-only-uuid", "quote", "variable-tracking", "common-words" or
            "frequent-words". In RULER's names, the needle tasks are niah_single, niah_multikey_1,
            niah_multivalue and niah_multiquery, the two of needles only are niah_multikey_2 and 3,
            and the last three are vt, cwe and fwe.
        lengths: Sequence lengths in tokens, including the answer.
        query_agnostic: Cuts the context to the policy's budget before the question is read. A
            budget below 1 is then that share of the shortest context at each length. The question
            is read whole, and the cache is then cut again.
        haystack: A text or JSONL file, a folder or a glob, whose text replaces the filler.
        text_field, encoding: Of the haystack's records and files.
        seed: Determines the examples.
        Others: As for `generate`. Decoding is greedy.
    """
    check_task(task)
    given: list[Any] = np.atleast_1d(np.array(lengths, object)).tolist()
    for length in given or [0]:
        check_count("Each length", length, least=token_tasks.SHORTEST)
        check_limit("lengths", length)
    lengths = list(dict.fromkeys(map(int, given)))
    check_count("samples", samples)
    check_count("batch_size", batch_size)
    check_seed(seed)
    if query_agnostic and task in token_tasks.TASKS:
        raise KvlabError(
            f"{task} has no question apart from its context. Leave out --query-agnostic, or use a "
            "text task such as needle."
        )
    config = io.from_dict({"data": {"text_field": text_field, "encoding": encoding}}).data
    text = None if haystack is None else _read_haystack(task, haystack, config, max(lengths))
    engine = Engine.of(
        model,
        policy=policy,
        cache_dtype=cache_dtype,
        batch_size=batch_size,
        prefill_chunk=prefill_chunk,
        extrapolate=extrapolate,
        expert_slots=expert_slots,
        expert_policy=expert_policy,
        route_predictor=route_predictor,
        mesh=mesh,
    )
    model, experts, is_text = engine.model, engine.experts, task in ruler.TASKS
    model.check_length(max(lengths))
    check_window(engine, max(lengths))
    size = experts.rows_at_once(batch_size) if experts else batch_size
    size *= _BATCHES_AT_ONCE if is_text and not query_agnostic else 1

    def make_example(length: int, index: int) -> RecallPrompt | _TokenPrompt:
        if is_text:
            return make_prompt(model, task, length, index, seed=seed, raw=raw, haystack=text)
        rng = token_tasks.random_for("test", seed, length, index)
        example = token_tasks.TASKS[task](rng, length, model.config.vocab_size)
        first = example.answers.argmax() - 1  # so that every answer comes from a decode step
        return _TokenPrompt(example.tokens[:first], *(x[first:] for x in example))

    examples: dict[int, list[Any]] = {length: [] for length in lengths}
    # Writing a text is slow, since fitting it to its length tokenises it many times.
    with progress_bar("Writing prompts", len(lengths) * samples, progress and is_text) as show:
        for done, (length, index) in enumerate(itertools.product(lengths, range(samples)), 1):
            examples[length].append(make_example(length, index))
            show(done)
    engines = {n: _engine_for(engine, x, query_agnostic) for n, x in examples.items()}
    usages: list[CacheUsage] = []
    scores: dict[int, list[float]] = {length: [] for length in lengths}
    with progress_bar(task, len(lengths) * samples, progress) as show:
        for length, rows in examples.items():
            for first in range(0, samples, size):
                found, usage = _score(engines[length], rows[first : first + size], query_agnostic)
                scores[length] += found
                usages.append(usage)
                show(sum(map(len, scores.values())))
    peak = CacheUsage.peak(usages)
    return Recall(
        task,
        {length: statistics.fmean(x) for length, x in scores.items()},
        {n: statistics.stdev(x) / samples**0.5 if samples > 1 else None for n, x in scores.items()},
        samples,
        experts.traffic if experts else None,
        peak.cache_bytes,
        peak.peak_cache_bytes,
        **describe(policy),
        query_agnostic=query_agnostic,
        haystack=text.name if text else None,
        cache_dtype=cache_dtype,
        host_cache_bytes=peak.host_cache_bytes,
    )


def _read_haystack(task: str, location: str | Path, config: DataConfig, length: int) -> Haystack:
    if task not in ruler.HAYSTACK_TASKS:
        raise KvlabError(
            f"{task} has no filler for a text to replace. Leave out --haystack, or use one of "
            f"{', '.join(ruler.HAYSTACK_TASKS)}."
        )
    return Haystack.read(find_source(location, config), length)


def _engine_for(engine: Engine, examples: Sequence[Any], query_agnostic: bool) -> Engine:
    """Returns the engine for one length's examples, and checks that its budget can hold each."""
    contexts = [x.context_length for x in examples] if query_agnostic else []
    if contexts:  # one budget for all, so that they share a batch and a compiled program
        policy = for_length(engine.spec.policy, min(contexts))
        engine = engine.under(policy, engine.spec.cache_dtype)
    check_policy(engine.model, engine.spec.policy, [*contexts, *(len(x.tokens) for x in examples)])
    return engine


def _score(engine: Engine, examples: list[Any], agnostic: bool) -> tuple[list[float], CacheUsage]:
    """Returns each example's score: by teacher forcing for token ids, by generating for text."""
    if isinstance(examples[0], _TokenPrompt):
        prompts, continuations, answers = zip(*examples, strict=True)
        found, usage = score_tokens(engine, prompts, continuations)
        return [float(x.is_greedy[y].mean()) for x, y in zip(found, answers, strict=True)], usage
    result = answer_prompts(engine, examples, agnostic)
    scores = [x.question.score(y.text or "") for x, y in zip(examples, result.outputs, strict=True)]
    sizes = result.peak_cache_tokens, result.cache_bytes, result.peak_cache_bytes
    return scores, CacheUsage(*sizes, host_cache_bytes=result.host_cache_bytes)
