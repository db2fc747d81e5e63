"""`compress`: calibrates a model, converts its attention, distils it and saves the result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.checkpoints.models import loaded
from kvlab.checkpoints.run_folder import RunFolder, stored_data_hash
from kvlab.compression.budget import cached_values
from kvlab.compression.methods import checked_ranks, converter
from kvlab.compression.preparation import TOKENS_PER_CHANNEL, measure, prepare
from kvlab.compression.source import grouped_layers
from kvlab.compression.stages import compress_in_folder
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_seed
from kvlab.data.sources import Locations
from kvlab.errors import KvlabError
from kvlab.io.files import as_path
from kvlab.model.decoder import Decoder
from kvlab.model.size import model_size
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike
from kvlab.report import display, plots
from kvlab.report.progress import progress_bar
from kvlab.train.tasks.rank_report import rank_figure


@dataclass(frozen=True)
class Compression(display.Shown):
    """The result of `compress`: the converted model, its KV cache size and its KL divergence."""

    cache_ratio: float  # measured, against the source model
    cache_bytes_per_token: int
    ranks: dict[str, list[int]]  # LRKV's key_rank and value_rank, by layer
    kl: float  # from the source model on held-out text, in nats per token
    linear_layers: list[int]  # linear attention layers, which are not converted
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
    """Shrinks an MHA or GQA model's KV cache. The same call with the same `out` resumes.

    Args:
        data: Text to calibrate and distil on, as for `fit`. Some is held out.
        cache_ratio: The largest KV cache size allowed, as a fraction of the original's.
        method: "lrkv" (low-rank KV), "mla" (multi-head latent) or "gqa" (grouped-query).
        ranks: For LRKV: "uniform", "greedy" (the default) or "learned", which needs steps.
        steps: Steps of distillation from `model`, which trains the attention layers. 0 skips it.
        context: The sequence length in tokens. By default the model's, up to 1,024.
        batch_size: Sequences per step. By default about 1,024 tokens for each device.
        settings: Overrides `train` and `data` settings, such as `{"train.learning_rate": 1e-3}`.
        out: The run folder to write. None saves nothing.
    """
    check_seed(seed)
    check_count("steps", steps, least=0)
    ranks = checked_ranks(method, ranks, steps)
    changes = io.flatten(settings or {})
    if stray := [key for key in changes if not key.startswith(("train.", "data."))]:
        raise KvlabError(f"compress cannot change {stray[0]}. Set only train.* and data.*.")
    out = None if out is None else as_path(out)
    model = loaded(model, mesh)
    convert = converter(model, method, ranks, cache_ratio)
    distilling = prepare(
        model, data, steps, context, batch_size, changes, seed, progress, stored_data_hash(out)
    )
    least = TOKENS_PER_CHANNEL * model.config.width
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
            student, kl = compress_in_folder(folder, converted, distilling, steps)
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
