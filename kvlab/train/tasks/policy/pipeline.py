"""`train_policy`: trains the learned eviction policy's scorer, in resumable stages."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from kvlab.checkpoints.models import loaded
from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_counts, check_seed
from kvlab.configs.training import TrainConfig
from kvlab.data.sources import Locations, Source, as_locations, find_source
from kvlab.data.windows import cut_windows
from kvlab.errors import KvlabError
from kvlab.inference.answering import model_identity
from kvlab.inference.context import check_context
from kvlab.inference.self_sampling import sample_passages
from kvlab.io import files
from kvlab.io.stored_arrays import store_once
from kvlab.kernels_pallas.padding import round_up
from kvlab.model.decoder import Decoder
from kvlab.model.policies import require_evicting_layers
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike, mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention.layers import evicting_layers
from kvlab.retention.policies.scorer import Scorer, has_scorer, save_scorer, training_of
from kvlab.train.loop import Trainer
from kvlab.train.tasks.policy import fitting, labels
from kvlab.train.tasks.policy.rows import SHORTEST_ROW, Layout, Row
from kvlab.train.tasks.token_labels import Quality

DEFAULT_TOKENS, LONGEST_DEFAULT_CONTEXT = 24_576, 1024
_HELD_OUT_EVERY, _BATCH_ROWS = 8, 32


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

    Args:
        data: Text, as for `fit`. Each location gives an equal part.
            By default the model samples its own, of many kinds.
        out: The folder in which each stage is saved, to pass to `kvlab.Learned` as `predictor`.
            A scorer in it is never replaced by one from other data or settings, except for
            `recall_weight`, which is applied after training.
        max_tokens: The most tokens of text to read or sample.
        context: Tokens in a training row. By default 1,024, or what the model is made for if less.
        recall_weight: How much a token's use to a quotation counts beside its use to new text.
            More helps to find facts, and costs some perplexity.
    """
    check_seed(seed)
    check_counts(max_tokens=max_tokens, epochs=epochs)
    check_counts(SHORTEST_ROW, context=context)
    if not (isinstance(recall_weight, int | float) and 0 <= recall_weight < math.inf):
        raise KvlabError(f"--recall-weight must be a number of 0 or more, not {recall_weight!r}.")
    settings = io.from_dict(
        {
            "train.learning_rate": learning_rate,
            "data.text_field": text_field,
            "data.encoding": encoding,
        }
    )
    sources = [] if data is None else [find_source(x, settings.data) for x in as_locations(data)]
    for source in sources:
        source.check()
    model = loaded(model, mesh)
    require_evicting_layers(model)
    context = context or min(model.config.usable_context, LONGEST_DEFAULT_CONTEXT)
    check_count("The model's context", context, least=SHORTEST_ROW)
    check_context(model, context, False, "A training row")
    layout = Layout.within(context)
    _check_enough(max_tokens, layout, "--max-tokens is")
    text = _read_text(model, sources, layout, max_tokens) if sources else None
    folder = RunFolder(out, {"task": "policy", **model_identity(model)}, {})
    with folder.claim():
        if text is None:
            count, samples = max_tokens // layout.text_length, folder.path / "samples"
            sizes = count * layout.passages, layout.passage_length
            text = sample_passages(model, *sizes, seed=seed, folder=samples, progress=progress)
        rows = _rows_by_file(model, text, layout, seed, folder.path / "labels")
        train, _ = _split([path for path, _ in rows])
        config = _schedule(
            model, len(fitting.pieces_of(train, layout.length)), epochs, learning_rate
        )
        stage = {"labels": files.digest([x.name for x in train]), "steps": config.steps}
        stage |= {"rate": learning_rate, "seed": seed}
        training = RunFolder(folder.path / f"training-{files.digest(stage)}", stage, {})
        with hosts.together():
            _check_same_scorer(folder.path, training.path)
        train, held_out = _split(_label_all(model, rows, progress))
        scorer = _fit(model, train, held_out, layout, config, seed, training, progress)
        use, quoted = fitting.quality(scorer, held_out)
        groups = [x.independent_groups for x in evicting_layers(model).values()]
        scorer = fitting.finished(scorer, recall_weight, train, groups)
        with hosts.together():
            if hosts.is_first():
                save_scorer(scorer, folder.path, training.path.name)
    tokens, held_out_tokens = (len(x) * layout.text_length for x in (rows, held_out))
    return PolicyRun(
        use.rank_correlation, use.top_recall, quoted, tokens, held_out_tokens, folder.path
    )


def _check_enough(tokens: int, layout: Layout, subject: str) -> None:
    if tokens < 2 * layout.text_length:
        raise KvlabError(
            f"{subject} {tokens:,} tokens, and one row to train on and one to hold out need "
            f"{2 * layout.text_length:,}. Give more, or a shorter --context."
        )


def _read_text(
    model: Decoder, sources: list[Source], layout: Layout, max_tokens: int
) -> np.ndarray:
    """Returns the first tokens of each source, joined, as whole rows that start with any BOS."""
    tokenizer, share = model.require_tokenizer(), max(max_tokens // len(sources), 1)
    end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]

    def first_tokens(source: Source) -> np.ndarray:
        documents = cut_windows(tokenizer, source.documents(), share, share)
        return np.concatenate([x if [*x[-1:]] == end else [*x, *end] for x in documents])[:share]

    tokens = np.concatenate([*map(first_tokens, sources)]).astype(np.int32)
    _check_enough(len(tokens), layout, "--data gives")
    model.check_inputs(tokens[:, None])
    rows, opening = tokens[: len(tokens) - len(tokens) % layout.text_length], tokenizer.added_ids[0]
    rows.reshape(-1, layout.text_length)[:, : len(opening)] = opening  # as every prompt starts
    return rows


def _rows_by_file(
    model: Decoder, text: np.ndarray, layout: Layout, seed: int, folder: Path
) -> list[tuple[Path, Row]]:
    """Lays out the rows, each with the file for its labels, which is named by what decides them."""
    version = ["gated and normed"] if labels.have_changed(model) else []
    texts = enumerate(text.reshape(-1, layout.text_length))
    rows = (layout.row(tokens, np.random.default_rng([seed, index])) for index, tokens in texts)
    return [
        (
            folder / f"{files.digest([x.tolist() for x in row] + version, length=20)}.safetensors",
            row,
        )
        for row in rows
    ]


def _label_all(model: Decoder, rows: list[tuple[Path, Row]], progress: bool) -> list[Path]:
    """Returns the path of a local copy of each row's labels."""
    paths = []
    with progress_bar("Labelling", len(rows), progress) as show:
        for path, row in rows:
            paths.append(store_once(path, functools.partial(labels.label, model, row)))
            show(len(paths))
    return paths


def _split(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the rows to train on, and those that are held out."""
    return [x for index, x in enumerate(paths) if index % _HELD_OUT_EVERY], paths[::_HELD_OUT_EVERY]


def _check_same_scorer(out: Path, training: Path) -> None:
    """Refuses to replace a scorer that another training run gave. An older one names no run."""
    if not has_scorer(out):
        return
    stored = training_of(out)
    if not (stored == training.name if stored else files.entries(training)):
        raise KvlabError(
            f"{out} holds a scorer that was trained on other --data, with other settings, or on "
            f"labels that kvlab has since corrected. Choose another --out, or delete "
            f"{out / 'scorer.json'} to replace it."
        )


def _schedule(model: Decoder, pieces: int, epochs: int, learning_rate: float) -> TrainConfig:
    rows = round_up(_BATCH_ROWS, batch_shards(mesh_of(model)))
    steps = max(epochs * pieces // rows, 1)
    return TrainConfig(
        steps=steps,
        batch_size=rows,
        learning_rate=learning_rate,
        weight_decay=0.1,
        warmup_steps=steps // 10,
        final_rate_share=0.0,
        val_every=max(steps // 5, 1),
        checkpoint_every=max(steps // 5, 500),
    )


def _fit(
    model: Decoder,
    train: list[Path],
    held_out: list[Path],
    layout: Layout,
    config: TrainConfig,
    seed: int,
    run: RunFolder,
    progress: bool,
) -> Scorer:
    mesh, scales = mesh_of(model), fitting.Scales.of(train, labels.bin_ages(layout))
    pieces, held_out_pieces = (fitting.pieces_of(x, layout.length) for x in (train, held_out))
    layers, fingerprint = list(evicting_layers(model)), model.fingerprint()
    task = fitting.scorer_task(
        layers, fingerprint, scales, pieces, held_out_pieces, config.batch_size, seed, mesh
    )
    trained = Trainer(task, config, run, mesh, None, progress).run().model
    return scales.folded_into(jax.tree.map(hosts.fetch, trained))
