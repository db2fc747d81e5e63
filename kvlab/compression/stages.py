"""Saves each stage of `compress` in its run folder, so that the same call resumes."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.checkpoints.failures import DamagedCheckpoint
from kvlab.checkpoints.models import describe, load
from kvlab.checkpoints.run_folder import RunFolder
from kvlab.checkpoints.store import Checkpoints
from kvlab.compression.distillation import Distillation
from kvlab.io.files import check_same_run, digest
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.parallel.mesh import mesh_of
from kvlab.train.tasks.language_model import fixed_train_settings
from kvlab.train.tasks.rank_report import write_rank_plot

Facts = dict[str, Any]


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


def compress_in_folder(
    folder: RunFolder,
    converted: Callable[[], Decoder],
    distilling: Distillation,
    steps: int,
    aligns: bool,
) -> tuple[Decoder, dict[str, float]]:
    """Converts and distils, reusing saved stages. Returns the model, and its KL on each text.

    Until the final model is saved, a rerun may change the distillation settings and still reuse the
    conversion, unless that `aligns` layers, which depends on those settings.
    """
    teacher = distilling.teacher
    settings = fixed_train_settings(distilling.config) | {"train.steps": steps}

    def conversion() -> tuple[Decoder, Facts]:
        return converted(), {"start_ranks": None}

    def result() -> tuple[Decoder, Facts]:
        if steps:
            stage = f"converted-{digest(settings)}" if aligns else "converted"
            student, facts = saved_stage(folder.path / stage, 0, teacher, conversion)
            start = facts["start_ranks"] and np.array(facts["start_ranks"])
            run = RunFolder(folder.path / f"distilling-{digest(settings)}", settings, {})
            student = distilling.run(student, start, run)
        else:
            student = converted()
        kl = distilling.divergences(student)
        return student, {"kl_by_text": kl, "kl_has_bos": True, "distilling": settings}

    student, facts = saved_stage(folder.path, steps, teacher, result)
    check_same_run(folder.path, settings | facts["distilling"], settings)
    if student.config.lrkv_ranks:
        write_rank_plot(student.config, folder.path)
    if teacher.require_tokenizer().added_ids[0] and not facts.get("kl_has_bos"):
        return student, distilling.divergences(student)
    return student, facts.get("kl_by_text") or {"data": facts["kl"]}  # all that older runs have
