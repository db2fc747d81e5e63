"""Distils the original model into a converted one.

It trains only the attention layers, unless some have become linear: then the rest of each block
must adapt too (RADLADS, arXiv 2505.03005). Embeddings never change.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.attention import SoftmaxAttention
from kvlab.checkpoints.run_folder import RunFolder, stage_folder
from kvlab.compression.hybrid import LINEAR_VARIANTS, attention_pairs
from kvlab.compression.source import grouped_layers
from kvlab.compression.text import (
    TOKENS_PER_BATCH,
    TOKENS_PER_CHANNEL,
    Text,
    calibration_context,
    with_bos,
)
from kvlab.configs import io
from kvlab.configs.fields import check_count
from kvlab.configs.sections import TrainConfig
from kvlab.data.corpus import Batch, Corpus, load_corpus
from kvlab.data.sources import Locations
from kvlab.errors import KvlabError
from kvlab.model.building import abstract_model, for_inference
from kvlab.model.decoder import Decoder
from kvlab.model.losses import divergences
from kvlab.model.mesh import check_batch
from kvlab.model.ranks import truncated
from kvlab.model.size import training_flops
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards, weight_shardings
from kvlab.train.loop import Task, Trainer
from kvlab.train.tasks.language_model import fixed_train_settings
from kvlab.train.tasks.ranks import search_ranks, search_steps

Weights = dict[str, Array]
_OTHER_WEIGHTS_RATE = 0.1  # of the attention layers' learning rate
_ALIGNING_RATE, _ALIGNING_STEPS = 5.0, 1 / 3  # relative to the distillation that follows
_SETTINGS = {"learning_rate": 1.5e-4, "weight_decay": 0, "decay": "linear", "val_tokens": 2048}
_HYBRID_RATE = 3e-3  # new linear layers have much further to go than factorised ones
_SAMPLED_BESIDE_DATA = 0.75


@dataclass(frozen=True)
class Distillation:
    """The teacher, text and training settings with which a converted model is distilled."""

    teacher: Decoder
    text: Text
    config: TrainConfig
    seed: int
    progress: bool

    def run(
        self, student: Decoder, start_ranks: Any = None, folder: RunFolder | None = None
    ) -> Decoder:
        """Returns the distilled student.

        With `start_ranks`, the first half of the steps also searches LRKV's ranks by masking. They
        come from an unfinished run of an early release, whose conversion has spare columns.
        """
        trainer = self._trainer(student, folder)
        if start_ranks is not None:
            search, ranks = search_ranks(trainer, student.config, np.array(start_ranks))
            student = truncated(_student(student, search.model, *trainer.task.fixed), ranks)
            trainer = replace(self._trainer(student, folder), first_step=search_steps(self.config))
        student = for_inference(_student(student, trainer.run().model, *trainer.task.fixed))
        return jax.device_put(student, weight_shardings(student, trainer.mesh))

    def aligned(self, student: Decoder, folder: Path | None = None) -> Decoder:
        """Trains each of the student's attention layers to give the teacher's layer's output.

        Every layer reads the teacher's input, so one's errors do not reach the next.
        """
        config = replace(
            self.config,
            steps=math.ceil(_ALIGNING_STEPS * self.config.steps),
            warmup_steps=int(_ALIGNING_STEPS * self.config.warmup_steps),
            learning_rate=_ALIGNING_RATE * self.config.learning_rate,
        )
        run = stage_folder(folder, "aligning", fixed_train_settings(config)) if folder else None
        trainer = self._trainer(student, run, aligning=True)
        trained = replace(trainer, config=config).run().model
        return for_inference(_student(student, trained, *trainer.task.fixed))

    def divergences(self, student: Decoder) -> dict[str, float]:
        """Returns the student's KL divergence from the teacher on each kind of held-out text."""
        trainer = self._trainer(student, None)
        weights = trainer.task.init()

        def on(corpus: Corpus) -> float:
            rows = functools.partial(corpus.validation_batches, self.config.val_tokens)
            task = replace(trainer.task, validation_batches=rows)
            return replace(trainer, task=task).validate(weights)

        return {kind: on(corpus) for kind, corpus in self._held_out.items()}

    @functools.cached_property
    def _held_out(self) -> dict[str, Corpus]:
        return self.text.held_out(self.config.val_tokens // 2)

    @functools.cached_property
    def _corpus(self) -> Corpus:
        """The rows to train on. They are sampled with another seed than calibration's."""
        rows = self.config.steps * self.config.batch_size
        return self.text.corpus(rows, self.seed ^ 1, repeat_given=True)

    def _train_batches(self, start: int, rows: Sequence[int]) -> Iterator[Batch]:
        return self._corpus.train_batches(self.config.batch_size, self.seed, start, rows)

    def _trainer(
        self, student: Decoder, folder: RunFolder | None, aligning: bool = False
    ) -> Trainer:
        """Returns the trainer of the student's weights.

        Each array is trained divided by its root mean square, so that one learning rate suits any
        model.
        """
        converted = grouped_layers(self.teacher)
        layers = tuple(f"blocks.{index}.attention." for index in converted)
        is_hybrid = any(
            not isinstance(student.blocks[index].attention, SoftmaxAttention) for index in converted
        )
        trained = "blocks." if is_hybrid and not aligning else layers
        arrays = {n: x for n, x in named_arrays(student).items() if n.startswith(trained)}
        arrays = {name: x.astype(jnp.float32) for name, x in arrays.items()}

        def size_of(name: str) -> Array:
            x = arrays.get(name.replace(".bias", ".kernel"), arrays[name])
            rate = 1 if name.startswith(layers) else _OTHER_WEIGHTS_RATE
            return rate * jnp.sqrt(jnp.mean(x**2) + 1e-12)

        sizes = {name: size_of(name) for name in arrays}
        mesh, config = mesh_of(self.teacher), self.config
        held_out = next(iter(self._held_out.values()))
        shapes = abstract_model(student.config, student.tokenizer)

        def init() -> Weights:
            scaled = {name: x / sizes[name] for name, x in arrays.items()}
            return jax.device_put(scaled, weight_shardings(scaled, mesh))

        task = Task(
            label="Aligning" if aligning else "Distilling",
            shapes=jax.eval_shape(lambda same: same, arrays),
            init=init,
            loss=functools.partial(_alignment_loss if aligning else _loss, shapes),
            train_batches=self._train_batches,
            validation_batches=functools.partial(held_out.validation_batches, config.val_tokens),
            description={},
            tokens_per_row=self.text.context,
            flops_per_token=training_flops(shapes),
            fixed=(self.teacher, sizes),
        )
        return Trainer(task, config, folder, mesh, None, self.progress)


def prepare(
    model: Decoder,
    data: Locations | None,
    *,
    sampled_share: float | None = None,
    steps: int = 0,
    context: int | None = None,
    batch_size: int | None = None,
    changes: Mapping[str, Any] | None = None,
    seed: int = 0,
    progress: bool = False,
    samples: Path | None = None,
    method: str | None = None,
) -> Distillation:
    """Loads the text and sets up distillation, ignoring the model's own training settings.

    Nothing is sampled until it is needed. The samples are then cached in the folder `samples`.
    """
    share = sampled_share
    if share is None:
        share = 1.0 if data is None else _SAMPLED_BESIDE_DATA
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise KvlabError(f"--sampled-share must be a number from 0 to 1, not {share!r}.")
    context = calibration_context(model) if context is None else context
    check_count("context", context, least=2)
    model.check_length(context)
    mesh = mesh_of(model)
    if batch_size is None:
        batch_size = batch_shards(mesh) * max(TOKENS_PER_BATCH // context, 1)
    train = {"steps": max(steps, 1), "batch_size": batch_size, "warmup_steps": steps // 10}
    rate = {"learning_rate": _HYBRID_RATE} if method in LINEAR_VARIANTS else {}
    defaults = {"context": context, "train": _SETTINGS | train | rate}
    config = io.from_dict(io.flatten(defaults) | dict(changes or {}))
    check_batch(config.train.batch_size, context, mesh)
    tokenizer, given = model.require_tokenizer(), None
    if data is not None or share < 1:
        least = max(0 if share else TOKENS_PER_CHANNEL * model.config.width, context + 1)
        given = with_bos(load_corpus(data, config, tokenizer, least))
        model.check_inputs(np.array([[given.largest_id]]))
    text = Text(model, given, float(share), context, samples, progress)
    return Distillation(model, text, config.train, seed, progress)


def _student(like: Decoder, trained: Weights, teacher: Decoder, sizes: Weights) -> Decoder:
    """Rebuilds the student from its trained attention arrays and the teacher's other weights."""
    own = {name: x * sizes[name] for name, x in trained.items()}
    return with_arrays(like, named_arrays(teacher) | own)


def _loss(
    like: Decoder, trained: Weights, batch: Batch, remat: bool, teacher: Decoder, sizes: Weights
) -> tuple[Array, dict[str, Any]]:
    student, real = _student(like, trained, teacher, sizes), batch.segment_ids != 0
    hidden, original = (
        model.hidden_states(batch.tokens, batch.segment_ids, remat=remat).hidden
        for model in (student, teacher)
    )
    loss = jnp.sum(divergences(teacher, hidden, original), where=real)
    return loss, {"loss": loss, "count": real.sum()}


def _alignment_loss(
    like: Decoder, trained: Weights, batch: Batch, remat: bool, teacher: Decoder, sizes: Weights
) -> tuple[Array, dict[str, Any]]:
    """Sums over tokens the layers' mean squared error, each relative to the teacher's output."""
    student, count = _student(like, trained, teacher, sizes), jnp.sum(batch.segment_ids != 0)

    def error(layer: Any, x: Array, expected: Array, context: Any) -> Array:
        found, expected = (y.astype(jnp.float32) for y in (layer(x, context)[0], expected))
        return jnp.sum((found - expected) ** 2) / (jnp.sum(expected**2) + 1e-20)

    pairs = zip(student.blocks, attention_pairs(teacher, batch), strict=True)
    errors = [(jax.checkpoint(error) if remat else error)(x.attention, *pair) for x, pair in pairs]
    loss = count * jnp.stack(errors).mean()
    return loss, {"loss": loss, "count": count}
