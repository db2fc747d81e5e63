"""`recall`: measures in-context recall against sequence length, on synthetic tasks."""

import bisect
import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.configs.fields import check_count, check_counts, check_seed
from kvlab.configs.limits import check_limit
from kvlab.data import recall as token_tasks
from kvlab.data import ruler
from kvlab.errors import KvlabError, unknown
from kvlab.eval.windows import warn_past_context
from kvlab.inference.generation import generate
from kvlab.inference.prompts import tokenize
from kvlab.inference.scoring import score_continuations
from kvlab.inference.usage import CacheUsage
from kvlab.model.decoder import Decoder
from kvlab.model.policies import check_policy
from kvlab.offload.expert_cache import with_expert_cache
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention import Policy
from kvlab.retention.by_name import describe

_TOKENS_PER_REFERENCE = 16
_BATCHES_IN_A_CALL = 8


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


def recall(
    model: Decoder | str | Path,
    task: str,
    lengths: int | Sequence[int],
    *,
    policy: Policy | None = None,
    samples: int = 64,
    raw: bool = False,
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

    Args:
        task: "mqar", "palindrome" or "stack", for a model trained on "generated:TASK". Or, for one
            that reads text, "needle", "needle-multikey", "needle-multivalue", "needle-multiquery",
            "variable-tracking", "common-words" or "frequent-words".
        lengths: Sequence lengths in tokens, including the answer.
        Others: As for `generate`. Decoding is greedy.
    """
    if task not in (known := token_tasks.TASKS.keys() | ruler.TASKS.keys()):
        raise KvlabError(unknown("task", task, known))
    lengths = list(dict.fromkeys(np.atleast_1d(lengths).tolist()))
    for length in lengths or [0]:
        check_count("Each length", length, least=token_tasks.SHORTEST)
        check_limit("lengths", length)
    check_counts(samples=samples, batch_size=batch_size, prefill_chunk=prefill_chunk)
    check_seed(seed)
    model, experts = with_expert_cache(model, mesh, expert_slots, expert_policy, route_predictor)
    model.check_length(max(lengths))
    warn_past_context(model, max(lengths))
    size = experts.rows_at_once(batch_size) if experts else batch_size
    size *= _BATCHES_IN_A_CALL if task in ruler.TASKS else 1  # `generate` refills its own rows

    def make_example(length: int, index: int) -> tuple[np.ndarray, Any]:
        rng = functools.partial(token_tasks.random_for, "test", seed, length, index)
        if task in ruler.TASKS:
            return _question_of_length(model, task, rng, length, raw)
        example = token_tasks.TASKS[task](rng(), length, model.config.vocab_size)
        first = example.answers.argmax() - 1  # so that every answer comes from a decode step
        return example.tokens[:first], token_tasks.Example(*(x[first:] for x in example))

    def score(prompts: Sequence[np.ndarray], expected: Sequence[Any]) -> list[float]:
        if task in token_tasks.TASKS:
            found, usage = score_continuations(
                model, prompts, [x.tokens for x in expected], empty, experts, prefill_chunk
            )
            usages.append(usage)
            return [
                float(x.is_greedy[y.answers].mean()) for x, y in zip(found, expected, strict=True)
            ]
        result = generate(
            model,
            prompts,
            policy=policy,
            max_new_tokens=[*map(_answer_tokens, expected)],
            temperature=0,
            repetition_penalty=1,  # a penalty would discourage the copying that the task needs
            batch_size=batch_size,
            prefill_chunk=prefill_chunk,
            expert_slots=experts,  # type: ignore[arg-type]
        )
        usages.append(
            CacheUsage(result.peak_cache_tokens, result.cache_bytes, result.peak_cache_bytes)
        )
        return [x.score(y.text or "") for x, y in zip(expected, result.outputs, strict=True)]

    examples: dict[int, list[Any]] = {length: [] for length in lengths}
    fits_text = task in ruler.TASKS  # slow, since it tokenises each prompt many times
    with progress_bar("Writing prompts", len(lengths) * samples, progress and fits_text) as show:
        for done, (length, index) in enumerate(itertools.product(lengths, range(samples)), 1):
            examples[length].append(make_example(length, index))
            show(done)
    check_policy(model, policy, (len(x) for rows in examples.values() for x, _ in rows))
    empty, usages = model.init_cache(1, 1, policy=policy), list[CacheUsage]()
    scores: dict[int, list[float]] = {length: [] for length in lengths}
    with progress_bar(task, len(lengths) * samples, progress) as show:
        for length, rows in examples.items():
            for first in range(0, samples, size):
                scores[length] += score(*zip(*rows[first : first + size], strict=True))
                show(sum(map(len, scores.values())))
    return Recall(
        task,
        {length: statistics.fmean(x) for length, x in scores.items()},
        {n: statistics.stdev(x) / samples**0.5 if samples > 1 else None for n, x in scores.items()},
        samples,
        experts.traffic if experts else None,
        *CacheUsage.peak(usages)[1:],
        **describe(policy),
    )


def _answer_tokens(question: ruler.Question) -> int:
    return _TOKENS_PER_REFERENCE * len(question.references)


def _question_of_length(
    model: Decoder, task: str, rng: Callable[[], np.random.Generator], length: int, raw: bool
) -> tuple[np.ndarray, ruler.Question]:
    """Returns a prompt and its question, with as much filler as fits `length` with the answer."""

    def make_example(size: int) -> tuple[np.ndarray, ruler.Question]:
        question, tokenizer = ruler.TASKS[task](rng(), size), model.require_tokenizer()
        in_turns = tokenizer.chat_template and not raw
        opening = tokenizer.encode(question.opening if in_turns else f"\n{question.opening}", False)
        return np.concatenate([tokenize(model, question.prompt, raw), opening]), question

    def needed(size: int) -> int:
        tokens, question = make_example(size)
        return len(tokens) + _answer_tokens(question)

    if needed(0) > length:
        raise KvlabError(f"{task} needs about {needed(0)} tokens here. Give longer --lengths.")
    # Length is not monotonic in the filler's size, but bisection ends just past a size that fits.
    return make_example(max(bisect.bisect(range(length), length, key=needed) - 1, 0))
