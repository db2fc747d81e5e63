"""`train_dynts`: trains DynTS's importance predictor from problems, in resumable stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from kvlab.checkpoints.models import loaded
from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs import io
from kvlab.configs.fields import check_counts, check_seed
from kvlab.configs.training import TrainConfig
from kvlab.data import sums
from kvlab.data.thinking import end_of_thinking
from kvlab.errors import KvlabError
from kvlab.inference.answering import (
    Answer,
    answer_problems,
    encode_problems,
    first_day,
    model_identity,
)
from kvlab.inference.context import check_context
from kvlab.io import files
from kvlab.kernels_pallas.padding import round_up
from kvlab.model.decoder import Decoder
from kvlab.model.policies import require_evicting_layers
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike, mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.problems import Problem
from kvlab.problems.grading import grade_responses
from kvlab.problems.layouts import Layout
from kvlab.problems.reading import read_responses, read_sets
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention.policies.marker import answer_start, automaton
from kvlab.retention.policies.predictor import Predictor, save_predictor
from kvlab.train.loop import Trainer
from kvlab.train.tasks.dynts import fitting
from kvlab.train.tasks.dynts.labels import Labelled, LabelledTrace
from kvlab.train.tasks.dynts.solutions import marker_in, solutions_in
from kvlab.train.tasks.token_labels import Quality

_HELD_OUT_EVERY, _BATCH_ROWS = 10, 16


@dataclass(frozen=True)
class PredictorRun(display.Shown):
    """The result of `train_dynts`: the predictor's held-out quality, and the traces used."""

    rank_correlation: float  # on held-out traces
    top_recall: float
    by_position: Quality  # of a predictor that knows only the position
    traces: int
    usable_traces: int  # correct, and with thinking before the marker
    without_gold: int
    out: Path


def train_dynts(
    model: Decoder | str | Path,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    responses: str | Path | None = None,
    solutions: bool = False,
    keep_prompt: bool = True,
    answer_marker: str | None = None,
    limit: int | None = None,
    samples: int = 1,
    max_tokens: int = 1024,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    instruction: str | None = None,
    prompt_template: str | None = None,
    answer_field: str | None = None,
    options_field: str | None = None,
    index_base: int | None = None,
    encoding: str = "utf-8",
    extrapolate: bool = False,
    raw: bool = False,
    epochs: int = 15,
    learning_rate: float = 5e-4,
    seed: int = 0,
    batch_size: int = 16,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> PredictorRun:
    """Samples traces, keeps the correct ones, labels them, and trains DynTS's predictor.

    Args:
        data: One file of problems or several, which train one predictor together.
        out: The folder in which each stage is saved, to pass to `kvlab.DynTS` as `predictor`.
        responses: A JSONL file with a `response` for each problem, to use instead of sampling.
        solutions: Whether to use the worked solutions that `data` holds instead of sampling.
        keep_prompt: If False, the prompts' tokens are labelled too, for a `DynTS` that evicts them.
        answer_marker: The text at which an answer starts. By default the end of the model's
            thinking, or with `solutions` the commonest of `</think>`, `####` and `\\boxed`.
        max_tokens: The most tokens in a sampled trace.
        Others: As for `reasoning`.
    """
    check_seed(seed)
    check_counts(
        limit=limit, samples=samples, epochs=epochs, batch_size=batch_size, max_tokens=max_tokens
    )
    io.from_dict({"train.learning_rate": learning_rate})
    layout = Layout(prompt_template, answer_field, options_field, index_base, encoding)
    sets, out = read_sets(data, "train", limit, seed, instruction, layout), files.as_path(out)
    digests = [x.digest for x in sets]
    if twice := [x.source for x in sets if digests.count(x.digest) > 1]:
        raise KvlabError(
            f"{twice[0]} and {twice[1]} hold the same problems, so held-out problems would be "
            "trained on. Give one of them."
        )
    if responses is not None and solutions:
        raise KvlabError("--solutions and --responses both give the traces. Leave one out.")
    given = None if responses is None else read_responses(responses, sets, limit, encoding)
    if solutions:
        given = [solutions_in(x) for x in sets]
        answer_marker = marker_in([text for texts in given for text in texts], answer_marker)
    model = loaded(model, mesh)
    require_evicting_layers(model)
    is_generated = all(x.source in sums.NAMES for x in sets)
    marker = answer_marker or (
        sums.MARKER if is_generated else end_of_thinking(model.require_tokenizer())
    )
    table = automaton(marker, model.require_tokenizer(), model.config.vocab_size)
    options = {"seed": seed}
    options |= io.given({"temperature": temperature, "top_k": top_k, "top_p": top_p})
    # A larger `limit` or `max_tokens` resumes in the same folder.
    identity = {"task": "dynts", "raw": raw, "data": " ".join(digests), **model_identity(model)}
    fingerprint, folder = identity["model"], RunFolder(out, identity | options, {})
    with folder.claim(), first_day(folder.path):
        answers, labels = [], folder.path / "labels"
        was_sampled = any(x.name.startswith("traces-") for x in files.entries(folder.path))
        if not (given or was_sampled):
            _refuse_other_traces(labels, [])
        for number, (_, problems, _, digest) in enumerate(sets):
            prompts = encode_problems(model, problems, raw, progress, extrapolate=extrapolate)
            if given:
                found = _given(model, problems, prompts, given[number], solutions, progress)
            else:
                ending = f"-{digest}" if len(sets) > 1 else ""
                ending += "-extrapolated" if extrapolate else ""
                found = answer_problems(
                    model,
                    problems,
                    prompts,
                    folder.path / f"traces-{max_tokens}{ending}.jsonl",
                    samples=samples,
                    batch_size=batch_size,
                    policy=None,
                    options=options | {"max_new_tokens": max_tokens, "extrapolate": extrapolate},
                    progress=progress,
                )
            answers += [answer | {"problem": (number, answer["problem"])} for answer in found]
        traces = _usable(answers, table, marker, not keep_prompt)
        every_trace = [trace for of_one_problem in traces for trace in of_one_problem]
        if given:
            check_context(model, max(len(x.tokens) for x in every_trace), extrapolate, "A trace")
            _refuse_other_traces(labels, every_trace)
        train, held_out = _label_all(model, traces, labels, progress)
        on = mesh_of(model)
        rows = round_up(_BATCH_ROWS, batch_shards(on))
        steps = max(epochs * len(fitting.rows_of(train)) // rows, 1)
        every = {"val_every": max(steps // 5, 1), "checkpoint_every": max(steps // 5, 500)}
        config = TrainConfig(steps=steps, batch_size=rows, learning_rate=learning_rate, **every)  # type: ignore[arg-type]
        stage = {
            "labels": files.digest([x.path.name for x in train]),
            "steps": steps,
            "rate": learning_rate,
            "marker": marker,
        }

        def new() -> Predictor:
            return Predictor(
                model.config.width, fingerprint, marker, nnx.Rngs(seed), not keep_prompt
            )

        task = fitting.predictor_task(new, train, held_out, rows, seed, on)
        run = RunFolder(folder.path / f"training-{files.digest(stage)}", stage, {})
        predictor = jax.tree.map(
            hosts.fetch, Trainer(task, config, run, on, None, progress).run().model
        )
        if hosts.is_first():
            save_predictor(predictor, folder.path)
    quality = fitting.predictor_quality(predictor, held_out)
    return PredictorRun(
        quality.rank_correlation,
        quality.top_recall,
        fitting.position_quality(train, held_out),
        traces=len(answers),
        usable_traces=len(train) + len(held_out),
        without_gold=sum(problem.gold is None for x in sets for problem in x.problems),
        out=folder.path,
    )


def _given(
    model: Decoder,
    problems: list[Problem],
    prompts: list[np.ndarray],
    responses: list[str],
    are_solutions: bool,
    progress: bool,
) -> list[Answer]:
    """Grades and tokenises supplied responses, in the format of sampled answers.

    A file's own solutions are taken to be right.
    """
    tokenizer = model.require_tokenizer()
    if are_solutions:
        verdicts = {index: True for index, text in enumerate(responses) if text}
    else:
        verdicts = grade_responses(problems, responses, progress)
    return [
        {
            "problem": index,
            "correct": correct,
            "prompt_tokens": prompts[index].tolist(),
            "tokens": tokenizer.encode(responses[index], add_special_tokens=False).tolist(),
        }
        for index, correct in verdicts.items()
    ]


def _usable(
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


def _refuse_other_traces(labels: Path, traces: Sequence[LabelledTrace]) -> None:
    """Refuses to replace a predictor that learnt from any trace that is not among these."""
    stored = {x.name for x in files.entries(labels) if x.suffix == ".safetensors"}
    either_way = (x._replace(with_prompt=y) for x in traces for y in (False, True))
    if stored - {trace.file_name() for trace in either_way}:
        raise KvlabError(
            f"{labels.parent} holds a run on other traces. Choose another --out, or repeat its "
            "--responses or --solutions and its --answer-marker, with no lower --limit."
        )


def _label_all(
    model: Decoder, traces: list[list[LabelledTrace]], folder: Path, progress: bool
) -> tuple[list[Labelled], list[Labelled]]:
    """Labels every trace, and returns the training set and the held-out set."""
    train: list[Labelled] = []
    held_out: list[Labelled] = []
    with progress_bar("Labelling", len(traces), progress) as show:
        for number, of_one_problem in enumerate(traces):
            for trace in of_one_problem:
                labelled = Labelled.make(model, trace, folder / trace.file_name())
                (train if number % _HELD_OUT_EVERY else held_out).append(labelled)
            show(number + 1)
    return train, held_out
