"""`compress`: calibrates, converts, distils and saves."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kvlab.checkpoints.failures import DamagedCheckpoint
from kvlab.checkpoints.models import describe, load, loaded
from kvlab.checkpoints.run_folder import RunFolder, stored_data_hash
from kvlab.checkpoints.store import Checkpoints
from kvlab.compression import gqa, lrkv, mla
from kvlab.compression.budget import cached_values
from kvlab.compression.calibration import Statistics, calibrate
from kvlab.compression.distillation import Distillation
from kvlab.compression.sensitivity import scaled_by_trial
from kvlab.compression.source import grouped_layers
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_seed
from kvlab.data.corpus import Batch, Corpus, PackedRows, load_corpus
from kvlab.data.sources import Locations
from kvlab.errors import KvlabError, unknown
from kvlab.io.files import as_path, check_same_run, digest
from kvlab.model.decoder import Decoder
from kvlab.model.mesh import check_batch
from kvlab.model.size import model_size
from kvlab.parallel import hosts
from kvlab.parallel.sharding import MeshLike, batch_shards, mesh_of
from kvlab.report import display, plots
from kvlab.report.progress import progress_bar
from kvlab.train import batches
from kvlab.train.tasks.language_model import FREE_SETTINGS
from kvlab.train.tasks.ranks import rank_figure, write_rank_plot

_METHODS, _RANKS = ("lrkv", "mla", "gqa"), ("uniform", "greedy", "learned")
_TOKENS_PER_CHANNEL = 4  # the least from which a covariance means something
_TOKENS_PER_BATCH = 1024
_LONGEST_DEFAULT_CONTEXT = 1024
_DISTILLING = {"learning_rate": 1.5e-4, "weight_decay": 0, "decay": "linear", "val_tokens": 2048}

# From the statistics to the model, and to the ranks that it starts at if they are to be learned.
Converter = Callable[[Mapping[int, Statistics]], tuple[Decoder, np.ndarray | None]]


@dataclass(frozen=True)
class Compression(display.Shown):
    cache_ratio: float  # measured, against the source model
    cache_bytes_per_token: int
    ranks: dict[str, list[int]]  # LRKV's key_rank and value_rank, by layer
    kl: float  # from the source model on held-out text, in nats per token
    linear_layers: list[int]  # left as they were
    out: Path | None
    model: Decoder = field(repr=False)

    def _illustrated(self) -> str:
        return plots.img(rank_figure(self.model.config)) if self.ranks else ""


def compress(
    model: Decoder | str | Path,
    data: Locations | None = None,
    *,
    cache_ratio: float,
    method: str = "lrkv",
    ranks: str | None = None,
    steps: int = 0,
    calibration_tokens: int = 16_384,
    context: int | None = None,
    batch_size: int | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> Compression:
    """Converts an MHA or GQA model so that it caches less. The same call with `out` resumes.

    Args:
        data: Text to calibrate and distil on, as for `fit`. Some is held out.
        cache_ratio: The most that the result may cache, as a share of what `model` does.
        method: "lrkv", "mla" or "gqa".
        ranks: For LRKV: "uniform", "greedy" (the default) or "learned", which needs steps.
        steps: Of distilling the attention layers from `model`.
        context: Tokens in a row. By default the model's, up to 1,024.
        batch_size: Rows in a step. By default about 1,024 tokens for each device.
        settings: Changes those of `train` and `data`, such as `{"train.learning_rate": 1e-3}`.
        out: The run folder to write. None saves nothing.
    """
    check_seed(seed)
    check_count("steps", steps, least=0)
    ranks = _checked_ranks(method, ranks, steps)
    changes = io.flatten(settings or {})
    if stray := [key for key in changes if not key.startswith(("train.", "data."))]:
        raise KvlabError(f"compress cannot change {stray[0]}. Set only train.* and data.*.")
    out = None if out is None else as_path(out)
    model = loaded(model, mesh)
    convert = converter(model, method, ranks, cache_ratio)
    distilling = prepare(
        model, data, steps, context, batch_size, changes, seed, progress, stored_data_hash(out)
    )
    least = _TOKENS_PER_CHANNEL * model.config.width
    check_count("calibration_tokens", calibration_tokens, least)
    identity = {
        "task": "compress",
        "model": model.fingerprint(),
        "dtype": model.dtype,
        "data_hash": distilling.corpus.fingerprint[:16],
        "method": method,
        "ranks": ranks,
        "cache_ratio": float(cache_ratio),
        "calibration_tokens": calibration_tokens,
        "context": distilling.corpus.train.context,
        "seed": seed,
    }

    def converted() -> tuple[Decoder, np.ndarray | None]:
        statistics = measure(model, distilling.corpus, calibration_tokens, seed, progress)
        with progress_bar("Converting", 1, progress) as show:
            show(0)
            result = convert(statistics)
            show(1)
        return result

    with hosts.together():
        folder = None if out is None else RunFolder(out, identity, {})
    if folder:
        with folder.claim():
            student, kl = _in_folder(folder, converted, distilling, steps)
    else:
        student, start_ranks = converted()
        student, kl = (
            distilling.run(student, start_ranks, None)
            if steps
            else (student, distilling.divergence(student))
        )
    return Compression(
        cached_values(student.config) / cached_values(model.config),
        model_size(student.config).cache_bytes_per_token,
        student.config.lrkv_ranks,
        kl,
        sorted(set(range(model.config.num_layers)) - grouped_layers(model).keys()),
        folder.path if folder else None,
        student,
    )


def _in_folder(
    folder: RunFolder,
    converted: Callable[[], tuple[Decoder, np.ndarray | None]],
    distilling: Distillation,
    steps: int,
) -> tuple[Decoder, float]:
    """Until the result is saved, other settings of distilling may go on from the conversion."""
    teacher = distilling.teacher
    settings = {f"train.{key}": x for key, x in vars(distilling.config).items()} | {
        "train.steps": steps
    }
    settings = {key: x for key, x in settings.items() if key not in FREE_SETTINGS}

    def stage(
        path: Path, step: int, make: Callable[[], tuple[Decoder, dict[str, Any]]]
    ) -> tuple[Decoder, dict[str, Any]]:
        if saved := (checkpoints := Checkpoints(path)).steps():
            try:
                model = load(path, teacher.dtype, mesh=mesh_of(teacher))
                return model, checkpoints.at(saved[-1]).description
            except DamagedCheckpoint as error:
                logging.getLogger("kvlab").warning("%s This stage runs again.", error)
            with hosts.together():
                if hosts.is_first():
                    checkpoints.set_aside_after(-1)
        model, facts = make()
        with checkpoints.writer(keep=1) as save:
            save(step, describe(model) | facts, weights=model)
        return model, facts

    def conversion() -> tuple[Decoder, dict[str, Any]]:
        student, start = converted()
        return student, {"start_ranks": None if start is None else start.tolist()}

    def result() -> tuple[Decoder, dict[str, Any]]:
        if steps:
            student, facts = stage(folder.path / "converted", 0, conversion)
            start = facts["start_ranks"] and np.array(facts["start_ranks"])
            run = RunFolder(folder.path / f"distilling-{digest(settings)}", settings, {})
            student, kl = distilling.run(student, start, run)
        else:
            kl = distilling.divergence(student := converted()[0])
        return student, {"kl": kl, "distilling": settings}

    student, facts = stage(folder.path, steps, result)
    check_same_run(folder.path, settings | facts["distilling"], settings)
    if student.config.lrkv_ranks:
        write_rank_plot(student.config, folder.path)
    return student, facts["kl"]


def converter(model: Decoder, method: str, ranks: str | None, ratio: float) -> Converter:
    """Checks the budget now, before any work."""
    if method == "mla":
        width = mla.cache_width(model, ratio)
        return lambda statistics: (mla.to_mla(model, statistics, width), None)
    if method == "gqa":
        count = gqa.kv_heads(model, ratio)
        return lambda statistics: (gqa.to_gqa(model, statistics, count), None)
    total, size = lrkv.total_rank(model, ratio), model.config.head_dim

    def to_lrkv(statistics: Mapping[int, Statistics]) -> tuple[Decoder, np.ndarray | None]:
        if ranks == "uniform":
            return lrkv.to_lrkv(model, statistics, lrkv.uniform_ranks(model, total)), None
        start = lrkv.greedy_ranks(model, statistics, total)
        if ranks == "greedy":
            return lrkv.to_lrkv(model, statistics, start), None
        held = np.zeros_like(start)
        layers = list(grouped_layers(model))
        held[layers] = np.minimum(start[layers] + max(size // 8, 2), size)
        return lrkv.to_lrkv(model, statistics, start, held), start

    return to_lrkv


def prepare(
    model: Decoder,
    data: Locations | None,
    steps: int,
    context: int | None,
    batch_size: int | None,
    changes: Mapping[str, Any],
    seed: int,
    progress: bool,
    data_hash: str | None = None,
) -> Distillation:
    """The source model's own training settings do not apply."""
    if context is None:
        context = min(model.config.context, _LONGEST_DEFAULT_CONTEXT)
    check_count("context", context, least=2)
    model.check_length(context)
    mesh = mesh_of(model)
    if batch_size is None:
        batch_size = batch_shards(mesh) * max(_TOKENS_PER_BATCH // context, 1)
    train = {"steps": max(steps, 1), "batch_size": batch_size, "warmup_steps": steps // 10}
    defaults = {"context": context, "train": _DISTILLING | train}
    config = io.from_dict(io.flatten(defaults) | dict(changes))
    check_batch(config.train.batch_size, mesh)
    least = max(_TOKENS_PER_CHANNEL * model.config.width, context + 1)
    corpus = load_corpus(data, config, model.require_tokenizer(), least, data_hash=data_hash)
    model.check_inputs(np.array([[corpus.largest_id]]))
    return Distillation(model, corpus, config.train, seed, progress)


def measure(
    model: Decoder, corpus: Corpus, tokens: int, seed: int, progress: bool
) -> dict[int, Statistics]:
    mesh, context = mesh_of(model), corpus.train.context
    size = batch_shards(mesh) * max(_TOKENS_PER_BATCH // context, 1)
    assert isinstance(corpus.train, PackedRows)  # only text is loaded for calibration
    count = -(-min(tokens, len(corpus.train.tokens)) // (size * context))
    # Another order than distilling's, which so starts on fresh text.
    stream = corpus.train_batches(size, seed ^ 1, 0, batches.local_rows(size, mesh))
    rows = [batches.place(batch, size, mesh) for batch in itertools.islice(stream, count)]
    with progress_bar("Calibrating", count + 1, progress) as show:

        def shown() -> Iterator[Batch]:
            for done, batch in enumerate(rows, start=1):
                yield batch
                show(done)

        statistics = calibrate(model, shown(), seed)
        show(count, "measuring each layer's sensitivity")
        # Each trial is a pass of its own, so it takes a sixteenth of the text.
        few = [jax.tree.map(lambda x: x[::2], batch) for batch in rows[::8]]
        statistics = scaled_by_trial(model, statistics, few)
        show(count + 1)
    return statistics


def _checked_ranks(method: str, ranks: str | None, steps: int) -> str | None:
    if method not in _METHODS:
        raise KvlabError(unknown("method", str(method), _METHODS))
    if ranks is not None and ranks not in _RANKS:
        raise KvlabError(unknown("kind of ranks", str(ranks), _RANKS))
    if method != "lrkv":
        if ranks not in (None, "uniform"):
            raise KvlabError(f"Only LRKV has ranks by layer. Leave --ranks out for {method}.")
        return None
    if ranks == "learned" and steps < 2:
        raise KvlabError("Learning ranks takes distilling. Give --steps, or use --ranks greedy.")
    return ranks or "greedy"
