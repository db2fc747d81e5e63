"""Fits the text tasks of `recall` to a length in tokens, and generates their answers."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvlab.checkpoints.models import with_plain_sampling
from kvlab.data import ruler, thinking
from kvlab.data.recall import random_for
from kvlab.data.ruler import Haystack
from kvlab.errors import KvlabError
from kvlab.inference.engine import Engine
from kvlab.inference.generation import Generation, continue_prompts
from kvlab.inference.prompts import tokenize
from kvlab.inference.sampling import Sampling
from kvlab.model.decoder import Decoder

_TOKENS_PER_REFERENCE = 16
_SPARE_TOKENS = 8  # after a reference that needs more than that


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


def answer_prompts(engine: Engine, prompts: Sequence[RecallPrompt], agnostic: bool) -> Generation:
    """Answers greedily. If query-`agnostic`, it first reads and cuts all the contexts at once."""
    # The caller has checked the lengths.
    engine = replace(engine, model=with_plain_sampling(engine.model), extrapolate=True)
    cache, unread = None, [x.tokens for x in prompts]
    if agnostic:
        contexts = [x.tokens[: x.context_length] for x in prompts]
        unread = [x.tokens[x.context_length :] for x in prompts]
        for context in contexts:
            engine.model.check_inputs(context[None])
        cache = engine.prefill(contexts).cache
    greedy = Sampling(temperature=0, repetition_penalty=1)  # a penalty would discourage copying
    limits = [x.max_new_tokens for x in prompts]
    return continue_prompts(engine, unread, greedy, limits, cache=cache)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Returns how many tokens at the start of two sequences are equal."""
    return int(np.cumprod(first[: len(second)] == second[: len(first)]).sum())
