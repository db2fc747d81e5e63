"""Fits the text tasks of `recall` to a length in tokens, and generates their answers."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvlab.checkpoints.models import with_plain_sampling
from kvlab.data import ruler, thinking
from kvlab.data.recall import random_for
from kvlab.data.ruler import Haystack
from kvlab.errors import KvlabError
from kvlab.inference.generation import Generation, generate
from kvlab.inference.prefilling import decoding_capacity, read_prompts
from kvlab.inference.prompts import tokenize
from kvlab.model.decoder import Decoder
from kvlab.offload.expert_cache import ExpertCache
from kvlab.retention import Policy

_TOKENS_PER_REFERENCE = 16
_SPARE_TOKENS = 8  # beside a reference that is longer than that


class RecallPrompt(NamedTuple):
    """A question as token ids: the context, the question itself, and the answer's opening."""

    tokens: np.ndarray
    context_length: int
    max_new_tokens: int
    question: ruler.Question


def make_prompt(
    model: Decoder,
    task: str,
    length: int,
    index: int,
    *,
    seed: int = 0,
    raw: bool = False,
    haystack: Haystack | None = None,
) -> RecallPrompt:
    """Returns a task's example of this index, with as much filler as fits with the answer."""
    tokenizer = model.require_tokenizer()
    options = {"filler": haystack.sentences} if haystack else {}

    @functools.cache
    def of_size(size: int) -> tuple[np.ndarray, int, ruler.Question]:
        question = ruler.TASKS[task](random_for("test", seed, length, index), size, **options)
        in_turns = tokenizer.chat_template and not raw
        prompt, lead_in = tokenize(model, question.prompt, raw), "\n"
        if in_turns:  # a reasoning model answers at once, and not in its thinking
            lead_in = thinking.answer_opening(tokenizer)
            if thinking.opens_thinking(tokenizer, prompt.tolist()):
                lead_in = thinking.end_of_thinking(tokenizer)
        opening = tokenizer.encode(lead_in + question.opening, False)
        limit = max(
            _TOKENS_PER_REFERENCE * len(question.references),
            len(tokenizer.encode(question.references[0], False)) + _SPARE_TOKENS,
        )
        return np.concatenate([prompt, opening]), limit, question

    def needed(size: int) -> int:
        tokens, limit, _ = of_size(size)
        return len(tokens) + limit

    if needed(0) > length:
        raise KvlabError(f"{task} needs about {needed(0)} tokens here. Give longer --lengths.")
    # Length is not monotonic in the filler's size, but bisection ends just past a size that fits.
    size = max(bisect.bisect(range(length), length, key=needed) - 1, 0)
    if haystack and size > len(haystack.words) and needed(size) < length:
        raise KvlabError(
            f"All of the haystack {haystack.name} fills only {needed(size):,} of {length:,} "
            "tokens. Give a longer text, or shorter --lengths."
        )
    tokens, limit, question = of_size(size)
    # Splitting the whole prompt's tokens gives both protocols the same ones.
    context_length = _common_length(tokens, tokenize(model, question.context, raw))
    return RecallPrompt(tokens, context_length, limit, question)


def answer_prompts(
    model: Decoder,
    prompts: Sequence[RecallPrompt],
    policy: Policy | None,
    cache_dtype: str | None,
    *,
    query_agnostic: bool,
    batch_size: int,
    prefill_chunk: int | None = None,
    experts: ExpertCache | None = None,
) -> Generation:
    """Answers greedily. With `query_agnostic`, all the contexts are first read and cut at once."""
    model = with_plain_sampling(model)
    cache, unread = None, [x.tokens for x in prompts]
    if query_agnostic:
        contexts = [x.tokens[: x.context_length] for x in prompts]
        unread = [x.tokens[x.context_length :] for x in prompts]
        for context in contexts:
            model.check_inputs(context[None])
        empty = model.init_cache(1, 1, policy=policy, cache_dtype=cache_dtype)
        capacity = decoding_capacity(empty, [*map(len, contexts)], 0)
        cache = read_prompts(
            model, contexts, empty, capacity, chunk=prefill_chunk, forward=experts
        ).cache
    return generate(
        model,
        unread,
        policy=policy,
        cache_dtype=cache_dtype,
        cache=cache,
        max_new_tokens=[x.max_new_tokens for x in prompts],
        extrapolate=True,  # the caller has checked the length
        temperature=0,
        repetition_penalty=1,  # a penalty would discourage the copying that the task needs
        batch_size=batch_size,
        prefill_chunk=prefill_chunk,
        expert_slots=experts,  # type: ignore[arg-type]
    )


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Returns how many tokens at the start of two sequences are equal."""
    return int(np.cumprod(first[: len(second)] == second[: len(first)]).sum())
