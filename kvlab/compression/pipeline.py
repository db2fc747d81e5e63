"""`compress`: calibrates a model, converts its attention, distils it and saves the result."""

import logging
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvlab.checkpoints.checkpoint import DamagedCheckpoint
from kvlab.checkpoints.models import load, loaded
from kvlab.checkpoints.own_format import describe
from kvlab.checkpoints.run_folder import RunFolder, check_same_run, stage_folder, stored_identity
from kvlab.checkpoints.store import Checkpoints, check_location
from kvlab.compression.distillation import Distillation, prepare
from kvlab.compression.hybrid import LINEAR_VARIANTS
from kvlab.compression.methods import checked_ranks, conversion, decode_flops, method_and_ranks
from kvlab.compression.source import cached_values, grouped_layers
from kvlab.compression.text import (
    CALIBRATION_TOKENS,
    TOKENS_PER_CHANNEL,
    Calibration,
    calibration_context,
)
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_seed
from kvlab.data.sources import Locations
from kvlab.errors import KvlabError
from kvlab.inference.context import check_context
from kvlab.io.files import as_path, digest
from kvlab.model.decoder import Decoder
from kvlab.model.size import model_size, without_windows
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike, mesh_of
from kvlab.report import display, plots
from kvlab.train.tasks.language_model import fixed_train_settings
from kvlab.train.tasks.ranks import rank_figure, write_rank_plot

Facts = dict[str, Any]  # saved in a stage's checkpoint, beside its model


@dataclass(frozen=True)
class Compression(display.Shown):
    """The result of `compress`: the converted model, its KV cache size and its KL divergence."""

    cache_ratio: float  # measured, against the source model
    cache_bytes_per_token: int  # within any sliding window
    ranks: dict[str, list[int]]  # LRKV's key_rank and value_rank, by layer
    kl: float  # in nats per token, on held-out `data`, or else the mean of `kl_by_text`
    linear_layers: list[int]  # linear attention layers, which are not converted
    out: Path | None
    model: Decoder = field(repr=False)
    kl_by_text: dict[str, float] = field(default_factory=dict)  # data, prose, code and maths
    method: str = "lrkv"
    step_flops_ratio: float = 1.0  # a decode step's FLOPs over the source's, at the longest context

    def _illustrated(self) -> str:
        return plots.img(rank_figure(self.model.config)) if self.ranks else ""


def compress(
    model: Decoder | str | Path,
    data: Locations | None = None,
    *,
    cache_ratio: float,
    method: str | None = None,
    ranks: str | None = None,
    steps: int = 0,
    calibration_tokens: int = CALIBRATION_TOKENS,
    sampled_share: float | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    encoding: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    extrapolate: bool = False,
    accept_new_tokens: bool = False,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> Compression:
    """Shrinks an MHA or GQA model's KV cache. The same call with the same `out` resumes.

    Every method but the hybrids is lossless at its largest ratio. With G KV heads of width d,
    LRKV's ratio is 1/G + rank/d.

    Args:
        model: A model, or whatever `load` takes. It is left unchanged.
        data: Text to calibrate and distil on, as for `fit`. Some is held out.
        sampled_share: The share of the text that the model samples itself, of many kinds. By
            default 0.75 beside `data`, and otherwise 1. Without `data`, the rest is Python's
            standard library.
        cache_ratio: The largest KV cache size allowed, as a fraction of the original's.
        method: "lrkv" (low-rank KV), "lrkv-values" (which keeps whole keys), "mla" (multi-head
            latent), "gqa" (grouped-query), or "hybrid" and "hybrid-kda", which turn all but
            `cache_ratio` of the layers into Gated DeltaNet or Kimi Delta Attention. By
            default the method of the run in `out`, or "lrkv" if `ranks` is given or the model has
            no RoPE, or else the best that reaches the ratio without slowing decoding.
        ranks: For LRKV: "uniform", "greedy" (the default) or "learned", which is slower and better.
        steps: Steps of distillation from `model`, which trains the attention layers. 0 skips it. A
            hybrid first aligns its new layers for a third as many, and then trains whole blocks.
            The learning rate, 1.5e-4 or for a hybrid 3e-3, is relative to each array's magnitude.
            The model from before distillation stays in `out`/converted.
        context: The sequence length in tokens. By default the model's, up to 1,024.
        batch_size: Sequences per step. By default about 1,024 tokens for each device.
        encoding: The encoding of the files of `data`. By default UTF-8.
        settings: Overrides `train` and `data` settings, such as `{"train.learning_rate": 1e-3}`.
        out: The run folder to write. None saves nothing.
        extrapolate: Allows a `context` past the one that the model states.
        accept_new_tokens: As for `fit`.
        calibration_tokens: How many tokens the conversion is fitted to. It needs at least four
            times the model's width.
        seed: Seeds the sampled text and the distillation.
        mesh, progress: As for `fit`.
    """
    check_seed(seed)
    check_count("steps", steps, least=0)
    checked_ranks("lrkv" if method is None else method, ranks)
    changes = io.combine(settings, {"data.encoding": encoding})
    if stray := [key for key in changes if not key.startswith(("train.", "data."))]:
        raise KvlabError(f"compress cannot change {stray[0]}. Set only train.* and data.*.")
    if out is not None:
        check_location(out := as_path(out))
    model = loaded(model, mesh)
    model.require_plain_weights("A conversion")
    stored = stored_identity(out)
    method, ranks = method_and_ranks(model, cache_ratio, method, ranks, stored)
    convert = conversion(model, method, ranks, cache_ratio)
    if stored and sampled_share is None:
        sampled_share = stored.get("sampled_share", 0)  # older runs sampled nothing
    distilling = prepare(
        model,
        data,
        sampled_share=sampled_share,
        steps=steps,
        context=context,
        batch_size=batch_size,
        changes=changes,
        seed=seed,
        progress=progress,
        samples=out and out / "samples",
        method=method,
    )
    text = distilling.text
    check_context(model, text.context, extrapolate, "A row of --context")
    least = TOKENS_PER_CHANNEL * model.config.width
    check_count("calibration_tokens", calibration_tokens, least)
    identity = {
        "task": "compress",
        "model": model.fingerprint(),
        "dtype": model.dtype,
        "data_hash": None,
        "sampled_share": text.sampled_share,
        "method": method,
        "ranks": ranks,
        "cache_ratio": float(cache_ratio),
        "calibration_tokens": calibration_tokens,
        "context": text.context,
        "seed": seed,
    } | (text.given.identity if text.given else {})
    if (factor_set := model.config.rope_scaling.factor_set) != "by_length":
        identity["rope_factors"] = factor_set
    has_bos = bool(model.require_tokenizer().added_ids[0])
    is_older = stored.get("task") == "compress" and not stored.get("tokenization_version")
    if has_bos and is_older and not accept_new_tokens:
        raise KvlabError(
            f"{out} holds a run whose rows did not all start with BOS, as this model needs. Choose "
            "another --out, or resume it on corrected rows with --accept-new-tokens."
        )

    def converted() -> Decoder:
        calibration = Calibration(text, calibration_tokens, seed, calibration_context(model))
        return convert(calibration, (lambda x: distilling.aligned(x, out)) if steps else None)

    with hosts.together():
        folder = RunFolder(out, identity, {"sampled_share": 0}, accept_new_tokens) if out else None
    if folder:
        with folder.claim():
            aligns = method in LINEAR_VARIANTS
            student, kl = _compress_in_folder(folder.path, converted, distilling, steps, aligns)
    else:
        student = distilling.run(converted()) if steps else converted()
        kl = distilling.divergences(student)
    longest = model.config.position_limit
    return Compression(
        cached_values(student.config) / cached_values(model.config),
        model_size(without_windows(student.config)).cache_bytes_per_token,
        student.config.lrkv_ranks,
        kl.get("data", statistics.fmean(kl.values())),
        sorted(set(range(model.config.num_layers)) - grouped_layers(model).keys()),
        folder.path if folder else None,
        student,
        kl,
        method,
        decode_flops(student, longest) / decode_flops(model, longest),
    )


def saved_stage(
    path: Path, step: int, source: Decoder, make: Callable[[], tuple[Decoder, Facts]]
) -> tuple[Decoder, Facts]:
    """Loads the model in `path` as `source` is loaded, or else makes it and saves it there."""
    if saved := (checkpoints := Checkpoints(path)).steps():
        try:
            model = load(path, source.dtype, mesh=mesh_of(source))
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


def _compress_in_folder(
    path: Path, converted: Callable[[], Decoder], distilling: Distillation, steps: int, aligns: bool
) -> tuple[Decoder, dict[str, float]]:
    """Converts and distils, reusing saved stages. Returns the model, and its KL on each text.

    Until the final model is saved, a rerun may change the distillation settings and still reuse the
    conversion, unless that `aligns` layers, which depends on those settings.
    """
    teacher = distilling.teacher
    settings = fixed_train_settings(distilling.config) | {"train.steps": steps}

    def result() -> tuple[Decoder, Facts]:
        if steps:
            stage = f"converted-{digest(settings)}" if aligns else "converted"
            student, facts = saved_stage(path / stage, 0, teacher, lambda: (converted(), {}))
            run = stage_folder(path, "distilling", settings)
            student = distilling.run(student, facts.get("start_ranks"), run)
        else:
            student = converted()
        kl = distilling.divergences(student)
        return student, {"kl_by_text": kl, "kl_has_bos": True, "distilling": settings}

    student, facts = saved_stage(path, steps, teacher, result)
    check_same_run(path, settings | facts["distilling"], settings)
    if student.config.lrkv_ranks:
        write_rank_plot(student.config, path)
    if teacher.require_tokenizer().added_ids[0] and not facts.get("kl_has_bos"):
        return student, distilling.divergences(student)
    return student, facts.get("kl_by_text") or {"data": facts["kl"]}  # older runs stored only this
