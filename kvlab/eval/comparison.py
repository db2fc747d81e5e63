"""`compare`: trains attention variants on the same batches, and measures loss, size and speed."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kvlab.checkpoints.run_folder import resumed_record
from kvlab.configs import io
from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.configs.config import Config
from kvlab.configs.fields import check_count, check_seed
from kvlab.data.corpus import Corpus, load_corpus
from kvlab.data.sources import Locations
from kvlab.errors import KvlabError
from kvlab.eval.comparison_report import Comparison, VariantResult, ranking_note, write_report
from kvlab.eval.comparison_variants import Variant, parse_variants
from kvlab.inference.engine import Engine
from kvlab.inference.generation import continue_prompts
from kvlab.inference.prompts import padded
from kvlab.inference.sampling import Sampling
from kvlab.inference.scoring import decode_and_score
from kvlab.io import files
from kvlab.model.building import for_inference
from kvlab.model.size import model_size, without_windows
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import MeshLike, defaults_to_ambient_mesh
from kvlab.report.progress import progress_bar
from kvlab.train.tasks.language_model import (
    DEFAULT_SETTINGS,
    Run,
    TrainingJob,
    identity,
    training_mesh,
)

FORMAT_VERSION = 1
_RECORD = "comparison.json"
_TIMED_ROWS, _TIMINGS = 8, 5
_DOCUMENTS_AT_ONCE = 16


@defaults_to_ambient_mesh
def compare(
    variants: str | Sequence[str] = "mha,mqa,gqa,mla,lrkv,local-global,gdn-h,kimi-linear",
    *,
    preset: Config | str | Path = "tiny",
    data: Locations | None = None,
    encoding: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    dtype: str | None = None,
    cache_dtype: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int = 1,
    seed: int = 0,
    out: str | Path | None = None,
    accept_new_tokens: bool = False,
    mesh: MeshLike | None = None,
    progress: bool = True,
    learn_ranks: bool | None = None,
    wandb: str | None = None,
) -> Comparison:
    """Trains each variant and writes an HTML report. A rerun skips the runs that finished.

    Args:
        variants: Attention variants' names, in a list or separated by commas. Each may have
            settings, as in "lrkv:key_rank=2,value_rank=4", which override `settings`.
        preset: A config, a preset's name, or a YAML file.
        data, encoding, steps, batch_size, dtype, settings, mesh, progress: As for `fit`.
        accept_new_tokens, wandb: As for `fit`.
        learn_ranks: Learns the ranks of each LRKV variant that does not say otherwise.
        cache_dtype: Measures loss, size and speed with a quantised KV cache. Training is the same,
            so the runs in `out` serve every cache dtype.
        seeds: How many runs of each variant, with seeds counting up from `seed`.
        out: The output folder. By default, one under runs/ named by a hash of settings and data.
            More seeds or variants add to it. Each run in it, such as mla/seed-0, is a run folder.
        seed: The first run's seed.
    """
    check_count("seeds", seeds)
    check_seed(seed)
    check_cache_dtype(cache_dtype)
    if not isinstance(wandb, str | None):
        raise KvlabError(f"`wandb` takes a project's name, not {wandb!r:.40}.")
    chosen = {x.label: x for x in parse_variants(variants, bool(learn_ranks))}
    named = {"train.steps": steps, "train.batch_size": batch_size, "dtype": dtype}
    changes = io.combine(settings, named | {"data.encoding": encoding})
    if "attention" in changes:
        raise KvlabError("compare sets `attention` itself. Use --variants.")
    configs = {name: _config_of(x, preset, changes) for name, x in chosen.items()}
    names = list(configs)
    dtypes = {name: _dtype_for(config, cache_dtype) for name, config in configs.items()}
    out = None if out is None else files.as_path(out)
    meshes = {name: training_mesh(config, mesh) for name, config in configs.items()}
    corpus = load_corpus(data, configs[names[0]])
    common = io.resolve(preset, changes | {"attention": "mha"})  # without any variant's settings
    shared = identity(common, corpus, seed=0) | {"attention": None}
    out = out or _default_folder(shared)
    record = _ComparisonFile(out, shared, accept_new_tokens)

    def job(name: str, seed: int) -> TrainingJob:
        folder = out / chosen[name].folder / f"seed-{seed}"
        inputs = configs[name], corpus, seed, folder, meshes[name]
        return TrainingJob(*inputs, accept_new_tokens=accept_new_tokens, name=name)

    # Each job checks its folder, before any trains.
    jobs = {name: [job(name, n) for n in range(seed, seed + seeds)] for name in names}
    record.write()
    runs = {name: [_on_host(x.run(progress, wandb)) for x in jobs[name]] for name in names}
    suffix = f"+{cache_dtype}" if cache_dtype else ""
    keys = {name: x.folder + suffix for name, x in chosen.items()}
    if record.hardware != _hardware() or not record.speeds.keys() >= {*keys.values()}:
        # Timings are comparable only if taken together, so a new variant means timing them all.
        record.hardware = _hardware()
        record.speeds = {}
        with progress_bar("Timing decoding", len(names), progress) as show:
            for name in names:
                engine = _engine(runs[name][0], dtypes[name])
                record.speeds[keys[name]] = _decode_throughput(engine, corpus)
                show(len(record.speeds))
        record.write()
    results = dict[str, VariantResult]()
    with progress_bar("Scoring by decoding", len(names), progress and bool(cache_dtype)) as show:
        for name in names:
            results[name] = _summarise(runs[name], corpus, record.speeds[keys[name]], dtypes[name])
            show(len(results))
    note = ranking_note(results)
    if "earlier_tokens" in record.shared:
        note = "No ranking: some of these runs trained, or were scored, on an older tokenisation."
    if learned := [name for name, x in configs.items() if x.train.learn_ranks and x.lrkv_ranks]:
        note += f" Ranks were learned for {' and '.join(learned)}."
    if cache_dtype:
        note += f" Loss, size and speed are those of decoding with the KV cache as {cache_dtype}."
    comparison = Comparison(results, note, record.hardware, out / "report.html", cache_dtype)
    write_report(comparison, runs, common, corpus.name)
    return comparison


def _config_of(variant: Variant, preset: Config | str | Path, changes: dict[str, Any]) -> Config:
    try:
        return io.resolve(preset, {**changes, **variant.settings, "attention": variant.attention})
    except KvlabError as error:
        raise KvlabError(f"{variant.label}: {error}") if variant.settings else error from None


def _default_folder(shared: dict[str, Any]) -> Path:
    """Finds a comparison by its settings, since their hash changes whenever kvlab gains one."""
    for path in sorted(Path("runs").glob(f"compare-{'[0-9a-f]' * 8}/{_RECORD}")):
        with contextlib.suppress(KvlabError):  # it has other settings, or cannot be read
            return _ComparisonFile(path.parent, shared).path.parent
    return Path("runs", f"compare-{files.digest(shared)}")


class _ComparisonFile:
    """The file comparison.json, with the settings that all runs share and their decode speeds."""

    def __init__(self, out: Path, shared: dict[str, Any], accept_new_tokens: bool = False) -> None:
        self.path = out / _RECORD
        if not (files.is_vacant(out) or files.is_file(self.path)):
            raise KvlabError(f"{out} exists and is not a comparison. Choose another --out.")
        stored = files.read_versioned(self.path, FORMAT_VERSION) if files.is_file(self.path) else {}
        began = DEFAULT_SETTINGS | stored.get("shared", shared)
        self.shared = resumed_record(out, began, shared, accept_new_tokens)
        self.hardware: str = stored.get("hardware", "")
        self.speeds: dict[str, float] = stored.get("speeds", {})

    def write(self) -> None:
        content = {"shared": self.shared, "hardware": self.hardware, "speeds": self.speeds}
        files.write_versioned(self.path, content, FORMAT_VERSION)


def _on_host(run: Run) -> Run:
    """Returns the run with its model in host memory, which frees the device for the next run."""
    return dataclasses.replace(run, model=jax.device_get(run.model))


def _dtype_for(config: Config, cache_dtype: str | None) -> str | None:
    """Returns None for a variant with no KV cache, and refuses one that the dtype cannot serve."""
    if cache_dtype is None or not model_size(without_windows(config)).cache_bytes_per_token:
        return None
    model_size(config, cache_dtype=cache_dtype)
    return cache_dtype


def _hardware() -> str:
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


def _engine(run: Run, cache_dtype: str | None) -> Engine:
    model = jax.device_put(for_inference(run.model))
    return Engine.of(model, cache_dtype=cache_dtype, extrapolate=True)


def _decode_throughput(engine: Engine, corpus: Corpus) -> float:
    """Returns the best of a few timings of decoding the context's second half, in tokens/s."""
    half = max(engine.model.config.context // 2, 2)
    text = next(corpus.validation_batches(_TIMED_ROWS * half, 1)).tokens
    prompts, sampling = np.resize(text, (_TIMED_ROWS, half - 1)), Sampling(ignore_eos=True)
    tries = (continue_prompts(engine, prompts, sampling, half) for _ in range(_TIMINGS))
    return max(result.decode_tokens_per_s or 0.0 for result in tries)


def _decoded_loss(engine: Engine, corpus: Corpus) -> float:
    """Returns the loss on the validation tokens, decoding each packed document by itself."""
    config = engine.model.config
    documents = [
        (tokens[ids == index], targets[ids == index], scored[ids == index])
        for batch in corpus.validation_batches(config.train.val_tokens, 1)
        for tokens, ids, targets, scored in zip(*batch, strict=True)
        for index in np.unique(ids[scored])
    ]
    documents.sort(key=lambda x: len(x[0]))
    size, sums = min(len(documents), _DOCUMENTS_AT_ONCE), []
    for first in range(0, len(documents), size):
        batch = documents[first : first + size]
        filled = batch + batch[:1] * (size - len(batch))  # so that one shape is compiled
        fed, real = padded([x for _, x, _ in filled], config.context)
        prompts, counts = [x[:1] for x, _, _ in filled], real.sum(axis=1, dtype=np.int32)
        (scores, _), _ = decode_and_score(engine, prompts, fed, counts)
        found = zip(fetch(scores.log_probability), batch, strict=False)
        sums += [-row[: len(scored)][scored].sum() for row, (_, _, scored) in found]
    return math.fsum(sums) / sum(int(scored.sum()) for _, _, scored in documents)


def _summarise(runs: list[Run], corpus: Corpus, speed: float, dtype: str | None) -> VariantResult:
    losses = [_decoded_loss(_engine(x, dtype), corpus) if dtype else x.val_loss for x in runs]
    size = model_size(runs[0].model.config, cache_dtype=dtype)
    return VariantResult(
        val_loss=statistics.fmean(losses),
        val_loss_std=statistics.stdev(losses) if len(losses) > 1 else None,
        val_losses=losses,
        params=size.params,
        cache_bytes_per_token=size.cache_bytes_per_token,
        state_bytes=size.state_bytes,
        decode_tokens_per_s=speed,
        val_loss_interval=_interval(losses),
    )


def _interval(losses: list[float]) -> list[float] | None:
    """Returns the 95% confidence interval of the mean over seeds, by Student's t."""
    from scipy.stats import t

    if (count := len(losses)) == 1:
        return None
    margin = float(t.ppf(0.975, count - 1)) * statistics.stdev(losses) / math.sqrt(count)
    return [statistics.fmean(losses) + sign * margin for sign in (-1, 1)]
