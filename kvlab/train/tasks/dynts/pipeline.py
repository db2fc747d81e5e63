"""`train_dynts`: trains DynTS's importance predictor from problems, in resumable stages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
from flax import nnx

from kvlab.checkpoints.run_folder import RunFolder, stage_folder
from kvlab.configs import io
from kvlab.configs.fields import check_counts
from kvlab.data import sums
from kvlab.data.thinking import end_of_thinking
from kvlab.errors import KvlabError
from kvlab.inference.answering import Answer, Answerer, first_day, model_identity
from kvlab.inference.context import check_context
from kvlab.inference.engine import Engine
from kvlab.inference.sampling import Sampling
from kvlab.io import files
from kvlab.model.cache_spec import require_evicting_layers
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike, mesh_of
from kvlab.problems.grading import grade_responses
from kvlab.problems.layouts import Layout, check_text
from kvlab.problems.reading import ProblemSet, read_responses, read_sets
from kvlab.report import display
from kvlab.retention.policies.dynts import automaton
from kvlab.retention.policies.predictor import Predictor, save_predictor
from kvlab.train.loop import Trainer
from kvlab.train.tasks.dynts import fitting, labels, traces
from kvlab.train.tasks.token_labels import Quality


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
        epochs, learning_rate: The passes over the labels, and the learning rate.
        Others: As for `reasoning`.
    """
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    check_counts(limit=limit, samples=samples, epochs=epochs, max_tokens=max_tokens)
    check_text("answer_marker", answer_marker)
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
        given = [traces.solutions_in(x) for x in sets]
        answer_marker = traces.marker_in([x for texts in given for x in texts], answer_marker)
    engine = Engine.of(model, batch_size=batch_size, extrapolate=extrapolate, mesh=mesh)
    model, tokenizer = engine.model, engine.model.require_tokenizer()
    require_evicting_layers(model)
    answerer = Answerer(engine, sampling, max_tokens, samples, raw, progress)
    is_generated = all(x.source in sums.NAMES for x in sets)
    marker = answer_marker or (sums.MARKER if is_generated else end_of_thinking(tokenizer))
    table = automaton(marker, tokenizer, model.config.vocab_size)
    # A larger `limit` or `max_tokens` resumes in the same folder.
    identity = {"task": "dynts", "raw": raw, "data": " ".join(digests), **model_identity(model)}
    folder = RunFolder(out, identity | {"seed": seed} | answerer.sampling_choices(), {})
    with folder.claim(), first_day(folder.path):
        label_folder = folder.path / "labels"
        if not (given or any(x.name.startswith("traces-") for x in files.entries(folder.path))):
            labels.refuse_other_traces(label_folder, [])
        answers = [*_answers(answerer, sets, given, solutions, folder.path)]
        usable = traces.usable_traces(answers, table, marker, not keep_prompt)
        if given:
            every = [trace for of_one_problem in usable for trace in of_one_problem]
            check_context(model, max(len(x.tokens) for x in every), extrapolate, "A trace")
            labels.refuse_other_traces(label_folder, every)
        train, held_out = labels.label_all(model, usable, label_folder, progress)

        def new() -> Predictor:
            width, rngs = model.config.width, nnx.Rngs(seed)
            return Predictor(width, identity["model"], marker, rngs, not keep_prompt)

        config = fitting.training_config(train, epochs, learning_rate, on := mesh_of(model))
        task = fitting.predictor_task(new, train, held_out, config.batch_size, seed, on)
        learnt = files.digest([x.path.name for x in train])
        stage = {"labels": learnt, "steps": config.steps, "rate": learning_rate, "marker": marker}
        run = stage_folder(folder.path, "training", stage)
        trained = Trainer(task, config, run, on, progress=progress).run().model
        predictor = jax.tree.map(hosts.fetch, trained)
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


def _answers(
    answerer: Answerer,
    sets: list[ProblemSet],
    given: list[list[str]] | None,
    are_solutions: bool,
    folder: Path,
) -> Iterator[Answer]:
    """Yields the graded answers to all sets: the `given` ones, or else sampled ones."""
    for number, (_, problems, _, digest) in enumerate(sets):
        prompts = answerer.prompts(problems)
        if given:
            if are_solutions:  # a file's own are taken to be right
                verdicts = {index: True for index, text in enumerate(given[number]) if text}
            else:
                verdicts = grade_responses(problems, given[number], answerer.progress)
            tokenizer = answerer.engine.model.require_tokenizer()
            found = traces.given_answers(tokenizer, prompts, given[number], verdicts)
        else:
            name = f"traces-{answerer.max_new_tokens}" + (f"-{digest}" if len(sets) > 1 else "")
            name += "-extrapolated" if answerer.engine.extrapolate else ""
            answerer.check(problems, prompts)
            found = answerer.answer(problems, prompts, folder / f"{name}.jsonl")
        yield from (answer | {"problem": (number, answer["problem"])} for answer in found)
