"""Chooses DynTS's training traces among sampled answers, given responses or worked solutions."""

from collections.abc import Mapping, Sequence

import numpy as np

from kvlab.data import sums
from kvlab.data.thinking import END_OF_THINKING
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.inference.answering import Answer
from kvlab.io.text_files import is_unicode
from kvlab.problems.reading import ProblemSet
from kvlab.retention.policies.dynts import answer_start
from kvlab.train.tasks.dynts.labels import LabelledTrace

_USUAL_MARKERS = (END_OF_THINKING, "####", "\\boxed")


def solutions_in(problems: ProblemSet) -> list[str]:
    """Returns each problem's worked solution, which is empty where its row has none."""
    solutions = [problem.solution for problem in problems.problems]
    if problems.source in sums.NAMES:
        raise KvlabError(
            f"{problems.source} holds no solutions: the model writes them. Leave out --solutions."
        )
    if not any(solutions):
        raise KvlabError(
            f"{problems.source} has no worked solution in its {len(solutions)} rows read. Put each "
            "in a field named `solution`, or before #### in `answer`, or leave out --solutions."
        )
    if not all(map(is_unicode, solutions)):
        raise KvlabError(f"A solution in {problems.source} is not valid Unicode. Save it as UTF-8.")
    return solutions


def marker_in(solutions: Sequence[str], asked: str | None) -> str:
    """Returns the answer marker: the one asked for, or else the usual one that most solutions hold.

    Training needs two solutions with working before the marker, so fewer are refused.
    """

    def count(marker: str) -> int:
        return sum(text.find(marker) > 0 for text in solutions)

    commonest = max(_USUAL_MARKERS, key=count)
    if count(marker := asked or commonest) >= 2:
        return marker
    remedy = "Name the text that starts their final answers with --answer-marker, or give more."
    if count(commonest) >= 2:
        remedy = f"Leave out --answer-marker to use {commonest}, which {count(commonest)} have."
    raise KvlabError(
        f"Training needs two solutions with working before {asked or ' or '.join(_USUAL_MARKERS)}, "
        f"and found {count(marker)} among {sum(map(bool, solutions))}. {remedy}"
    )


def given_answers(
    tokenizer: Tokenizer,
    prompts: Sequence[np.ndarray],
    responses: Sequence[str],
    verdicts: Mapping[int, bool],
) -> list[Answer]:
    """Tokenises the responses that have a verdict, into the form of sampled answers."""
    return [
        {
            "problem": index,
            "correct": correct,
            "prompt_tokens": prompts[index].tolist(),
            "tokens": tokenizer.encode(responses[index], add_special_tokens=False).tolist(),
        }
        for index, correct in verdicts.items()
    ]


def usable_traces(
    answers: list[Answer], table: np.ndarray, marker: str, with_prompt: bool
) -> list[list[LabelledTrace]]:
    """Returns the correct traces that have thinking before the marker, grouped by problem.

    The grouping keeps a problem from appearing in both the training and the held-out set.
    """
    traces: dict[tuple[int, int], list[LabelledTrace]] = {}
    for answer in answers:
        prompt, tokens = answer["prompt_tokens"], answer["tokens"]
        if answer["correct"] and (start := answer_start(table, tokens) or 0) >= 2:
            trace = LabelledTrace(
                np.array(prompt + tokens), slice(len(prompt), len(prompt) + start), with_prompt
            )
            traces.setdefault(answer["problem"], []).append(trace)
    if len(traces) < 2:
        right = sum(answer["correct"] for answer in answers)
        raise KvlabError(
            f"Of {len(answers)} traces, {right} are right, and those of {len(traces)} problems "
            f"have thinking before {marker!r}. Training needs at least two. Name the "
            "--answer-marker, or raise --limit, --samples or --max-tokens, or use easier problems."
        )
    return list(traces.values())
