"""`train_policy`: trains the learned eviction policy's scorer, in resumable stages."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.checkpoints.models import loaded
from kvlab.checkpoints.run_folder import RunFolder, stage_folder
from kvlab.checkpoints.sources import source_of
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_counts, check_seed
from kvlab.data.sources import Locations, Source, as_locations, find_source
from kvlab.data.windows import cut_windows
from kvlab.errors import KvlabError
from kvlab.inference.answering import model_identity
from kvlab.inference.context import check_context
from kvlab.inference.self_sampling import sample_passages
from kvlab.io import files
from kvlab.io.array_files import store_once
from kvlab.model.cache_spec import require_evicting_layers
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention.policies.scorer import FORMAT_VERSION, has_scorer, save_scorer, training_of
from kvlab.train.tasks.policy import fitting, labels, summary
from kvlab.train.tasks.policy.card import write_card
from kvlab.train.tasks.policy.rows import SHORTEST_ROW, QuotingRow, RowShape
from kvlab.train.tasks.token_labels import Quality

DEFAULT_TOKENS = 24_576
LONGEST_DEFAULT_CONTEXT = 1024
_HELD_OUT_EVERY = 8


@dataclass(frozen=True)
class PolicyRun(display.Shown):
    """The result of `train_policy`: how well the scorer ranks each head's held-out tokens."""

    rank_correlation: float  # with a token's use to later text
    top_recall: float  # the share of the most used fifth that is in the predicted top fifth
    quoted: Quality  # the same, for its use to a quotation
    tokens: int  # of text, without the quotations
    held_out_tokens: int
    out: Path


def train_policy(
    model: Decoder | str | Path,
    data: Locations | None = None,
    *,
    out: str | Path,
    max_tokens: int = DEFAULT_TOKENS,
    context: int | None = None,
    recall_weight: float = 0.01,
    text_field: str = "text",
    encoding: str = "utf-8",
    epochs: int = 5,
    learning_rate: float = 8e-3,
    seed: int = 0,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> PolicyRun:
    """Labels plain text with the model's own attention, and fits a scorer for `kvlab.Learned`.

    Every eighth row is held out. The labels take about 2 bytes × layers × width on disk for each
    token. Decoding needs only scorer.json and scorer.safetensors, which also serve sequences longer
    than `context`.

    Args:
        data: Text, as for `fit`. Each location gives an equal part.
            By default the model samples its own, of many kinds.
        out: The folder in which each stage is saved, to pass to `kvlab.Learned` as `predictor`.
            A scorer in it is never replaced by one from other data or settings, except for
            `recall_weight`, after which only the summary slot is fitted again. Its README.md is a
            model card. Its labels and samples derive from the text, and are not for sharing.
        max_tokens: The most tokens of text to read or sample.
        context: Tokens in a training row. By default 1,024, or what the model is made for if less.
        recall_weight: How much a token's use to a quotation counts beside its use to new text.
            More helps to find facts, and costs some perplexity.
        epochs, learning_rate, seed: The passes over the labels, the learning rate, and the seed.
        Others: As for `perplexity`.
    """
    check_seed(seed)
    check_count("max_tokens", max_tokens)
    check_count("epochs", epochs)
    check_counts(SHORTEST_ROW, context=context)
    if not (isinstance(recall_weight, int | float) and 0 <= recall_weight < math.inf):
        raise KvlabError(f"--recall-weight must be a number of 0 or more, not {recall_weight!r}.")
    reading = {"text_field": text_field, "encoding": encoding}
    settings = io.from_dict({"data": reading, "train.learning_rate": learning_rate})
    sources = [] if data is None else [find_source(x, settings.data) for x in as_locations(data)]
    for source in sources:
        source.check()
    origin = source_of(model) if isinstance(model, Decoder) else str(model)
    model = loaded(model, mesh)
    require_evicting_layers(model)
    context = context or min(model.config.usable_context, LONGEST_DEFAULT_CONTEXT)
    check_count("The model's context", context, least=SHORTEST_ROW)
    check_context(model, context, False, "A training row")
    shape = RowShape.within(context)
    _check_enough(max_tokens, shape, "--max-tokens is")
    text = _read_text(model, sources, shape, max_tokens) if sources else None
    folder = RunFolder(out, {"task": "policy", **model_identity(model)}, {})
    with folder.claim():
        if text is None:
            count, samples = max_tokens // shape.text_length, folder.path / "samples"
            sizes = count * shape.passages, shape.passage_length
            text = sample_passages(model, *sizes, seed=seed, folder=samples, progress=progress)
        texts = enumerate(text.reshape(-1, shape.text_length))
        rows = [shape.row(x, np.random.default_rng([seed, index])) for index, x in texts]
        paths = [folder.path / "labels" / _labels_file(model, row) for row in rows]
        train, _ = _split(paths)
        config = fitting.schedule(model, len(train) * shape.length, epochs, learning_rate)
        stage = {"labels": files.digest([x.name for x in train]), "steps": config.steps}
        stage |= {"rate": learning_rate, "seed": seed}
        training, is_version_1 = _training_folder(folder.path, stage)
        with hosts.together():
            _check_same_scorer(folder.path, training.path)
        with progress_bar("Labelling", len(rows), progress) as show:
            for index, row in enumerate(rows):  # a bucket's path is replaced by a local copy's
                paths[index] = store_once(paths[index], functools.partial(labels.label, model, row))
                show(index + 1)
        train, held_out = splits = _split(paths)
        fit = shape, config, seed, training, progress, is_version_1
        scorer = fitting.fit_scorer(model, splits, *fit)
        use, quoted = fitting.quality(scorer, held_out)
        scorer = fitting.finished(scorer, model, recall_weight, train)
        if summary.can_have_summary(model) and not is_version_1:
            stage = {"training": training.path.name, "recall_weight": recall_weight}
            run = stage_folder(folder.path, "summary", stage)
            weights = summary.fit_summary(model, scorer, _split(rows), seed, run, progress)
            scorer = replace(scorer, summary=weights)
        tokens, held_out_tokens = (len(x) * shape.text_length for x in (rows, held_out))
        shown = {
            "Text": "Supplied with `--data`" if sources else "The model's own samples",
            "Tokens": f"{tokens:,}, of which {held_out_tokens:,} were held out",
            "`--context`": context,
            "`--recall-weight`": recall_weight,
            "`--epochs`": epochs,
            "`--learning-rate`": learning_rate,
            "`--seed`": seed,
        }
        with hosts.together():
            if hosts.is_first():
                save_scorer(scorer, folder.path, training.path.name)
                version = files.digest([training.path.name, float(recall_weight)])
                write_card(folder.path, scorer, origin, (use, quoted), shown, version)
    return PolicyRun(
        use.rank_correlation, use.top_recall, quoted, tokens, held_out_tokens, folder.path
    )


def _check_enough(tokens: int, shape: RowShape, subject: str) -> None:
    if tokens < 2 * shape.text_length:
        raise KvlabError(
            f"{subject} {tokens:,} tokens, and one row to train on and one to hold out need "
            f"{2 * shape.text_length:,}. Give more, or a shorter --context."
        )


def _read_text(model: Decoder, sources: list[Source], shape: RowShape, limit: int) -> np.ndarray:
    """Returns the first tokens of each source, joined, as whole rows that start with any BOS."""
    tokenizer, share = model.require_tokenizer(), max(limit // len(sources), 1)
    end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]

    def first_tokens(source: Source) -> np.ndarray:
        documents = cut_windows(tokenizer, source.documents(), share, share)
        return np.concatenate([x if [*x[-1:]] == end else [*x, *end] for x in documents])[:share]

    tokens = np.concatenate([*map(first_tokens, sources)]).astype(np.int32)
    _check_enough(len(tokens), shape, "--data gives")
    model.check_inputs(tokens[:, None])
    rows, opening = tokens[: len(tokens) - len(tokens) % shape.text_length], tokenizer.added_ids[0]
    rows.reshape(-1, shape.text_length)[:, : len(opening)] = opening  # as every prompt starts
    return rows


def _labels_file(model: Decoder, row: QuotingRow) -> str:
    """Names the file of a row's labels by a hash of the row and of the labels' definition."""
    version = ["gated and normed"] if labels.differ_from_older_runs(model) else []
    return f"{files.digest([x.tolist() for x in row] + version, length=20)}.safetensors"


def _split(rows: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the rows to train on, and those that are held out."""
    return [x for index, x in enumerate(rows) if index % _HELD_OUT_EVERY], rows[::_HELD_OUT_EVERY]


def _training_folder(out: Path, stage: dict[str, Any]) -> tuple[RunFolder, bool]:
    """Also returns whether it is that of a finished scorer of version 1, which then stays one."""
    older = stage_folder(out, "training", stage)
    current = stage_folder(out, "training", stage | {"version": FORMAT_VERSION})
    if has_scorer(out) and files.entries(older.path) and not files.entries(current.path):
        return older, True
    return current, False


def _check_same_scorer(out: Path, training: Path) -> None:
    """Refuses to replace a scorer from another training run. Older scorers do not name theirs."""
    if not has_scorer(out):
        return
    stored = training_of(out)
    if not (stored == training.name if stored else files.entries(training)):
        raise KvlabError(
            f"{out} holds a scorer that was trained on other --data, with other settings, or on "
            f"labels that kvlab has since corrected. Choose another --out, or delete "
            f"{out / 'scorer.json'} to replace it."
        )
