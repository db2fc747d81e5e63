"""Loads the text for `compress`, and collects the source model's calibration statistics on it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from kvlab.compression.calibration import Statistics, calibrate
from kvlab.compression.distillation import Distillation
from kvlab.compression.sensitivity import scaled_by_trial
from kvlab.configs import io
from kvlab.configs.fields import check_count
from kvlab.data.corpus import Batch, Corpus, PackedRows, load_corpus
from kvlab.data.sources import Locations
from kvlab.model.decoder import Decoder
from kvlab.model.mesh import check_batch
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.report.progress import progress_bar
from kvlab.train import batches

TOKENS_PER_CHANNEL = 4  # the fewest tokens per model channel that give a usable covariance
TOKENS_PER_BATCH = 1024
_LONGEST_DEFAULT_CONTEXT = 1024
_DISTILLING = {"learning_rate": 1.5e-4, "weight_decay": 0, "decay": "linear", "val_tokens": 2048}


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
    """Loads the text and sets up distillation, ignoring the model's own training settings."""
    if context is None:
        context = min(model.config.context, _LONGEST_DEFAULT_CONTEXT)
    check_count("context", context, least=2)
    model.check_length(context)
    mesh = mesh_of(model)
    if batch_size is None:
        batch_size = batch_shards(mesh) * max(TOKENS_PER_BATCH // context, 1)
    train = {"steps": max(steps, 1), "batch_size": batch_size, "warmup_steps": steps // 10}
    defaults = {"context": context, "train": _DISTILLING | train}
    config = io.from_dict(io.flatten(defaults) | dict(changes))
    check_batch(config.train.batch_size, mesh)
    least = max(TOKENS_PER_CHANNEL * model.config.width, context + 1)
    corpus = load_corpus(data, config, model.require_tokenizer(), least, data_hash=data_hash)
    model.check_inputs(np.array([[corpus.largest_id]]))
    return Distillation(model, corpus, config.train, seed, progress)


def measure(
    model: Decoder, corpus: Corpus, tokens: int, seed: int, progress: bool
) -> dict[int, Statistics]:
    """Returns each layer's calibration statistics on `tokens` of text, scaled by sensitivity."""
    mesh, context = mesh_of(model), corpus.train.context
    size = batch_shards(mesh) * max(TOKENS_PER_BATCH // context, 1)
    assert isinstance(corpus.train, PackedRows)  # only text is loaded for calibration
    count = -(-min(tokens, len(corpus.train.tokens)) // (size * context))
    # A different seed from distillation's, so that distillation starts on other text.
    stream = corpus.train_batches(size, seed ^ 1, 0, batches.local_rows(size, mesh))
    rows = [batches.place(batch, size, mesh) for batch in itertools.islice(stream, count)]
    with progress_bar("Calibrating", count + 1, progress) as show:

        def shown() -> Iterator[Batch]:
            for done, batch in enumerate(rows, start=1):
                yield batch
                show(done)

        statistics = calibrate(model, shown(), seed)
        show(count, "measuring each layer's sensitivity")
        # Each sensitivity trial needs its own forward pass, so it uses a sixteenth of the text.
        few = [jax.tree.map(lambda x: x[::2], batch) for batch in rows[::8]]
        statistics = scaled_by_trial(model, statistics, few)
        show(count + 1)
    return statistics
