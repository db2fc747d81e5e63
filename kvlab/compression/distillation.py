"""Distils the original model into a converted one, training only the attention layers."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.compression.source import grouped_layers
from kvlab.configs.training import TrainConfig
from kvlab.data.corpus import Batch, Corpus
from kvlab.model.building import abstract_model, for_inference
from kvlab.model.decoder import Decoder
from kvlab.model.losses import divergences
from kvlab.model.ranks import truncated
from kvlab.model.size import training_flops
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import weight_shardings
from kvlab.train.loop import Task, Trainer
from kvlab.train.tasks.ranks import search_ranks, search_steps

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Distillation:
    """The teacher, text and training settings with which a converted model is distilled."""

    teacher: Decoder
    corpus: Corpus
    config: TrainConfig
    seed: int
    progress: bool

    def run(
        self, student: Decoder, start_ranks: np.ndarray | None, folder: RunFolder | None
    ) -> tuple[Decoder, float]:
        """Returns the distilled student and its held-out KL divergence from the teacher.

        With `start_ranks`, the first half of the steps also learns LRKV's ranks.
        """
        trainer = self._trainer(student, folder)
        if start_ranks is not None:
            search, ranks = search_ranks(trainer, student.config, start_ranks)
            student = truncated(_student(student, search.model, *trainer.task.fixed), ranks)
            trainer = dataclasses.replace(
                self._trainer(student, folder), first_step=search_steps(self.config)
            )
        outcome = trainer.run()
        student = for_inference(_student(student, outcome.model, *trainer.task.fixed))
        return jax.device_put(student, weight_shardings(student, trainer.mesh)), outcome.val_loss

    def divergence(self, student: Decoder) -> float:
        """Returns the student's held-out KL divergence from the teacher, without training."""
        trainer = self._trainer(student, None)
        return trainer.validate(trainer.task.init())

    def _trainer(self, student: Decoder, folder: RunFolder | None) -> Trainer:
        """Returns the trainer of the student's attention weights.

        Each array is trained divided by its root mean square, so that one learning rate suits any
        model.
        """
        layers = tuple(f"blocks.{index}.attention." for index in grouped_layers(self.teacher))
        arrays = {n: x for n, x in named_arrays(student).items() if n.startswith(layers)}
        arrays = {name: x.astype(jnp.float32) for name, x in arrays.items()}
        sizes = {
            name: jnp.sqrt(jnp.mean(arrays[name.replace(".bias", ".kernel")] ** 2) + 1e-12)
            for name in arrays
        }
        mesh, corpus, config = mesh_of(self.teacher), self.corpus, self.config
        shapes = abstract_model(student.config, student.tokenizer)

        def init() -> Arrays:
            scaled = {name: x / sizes[name] for name, x in arrays.items()}
            return jax.device_put(scaled, weight_shardings(scaled, mesh))

        task = Task(
            label="Distilling",
            shapes=jax.eval_shape(lambda same: same, arrays),
            init=init,
            loss=functools.partial(_loss, shapes),
            train_batches=functools.partial(corpus.train_batches, config.batch_size, self.seed),
            validation_batches=functools.partial(corpus.validation_batches, config.val_tokens),
            description={},
            tokens_per_row=corpus.train.context,
            flops_per_token=training_flops(shapes),
            fixed=(self.teacher, sizes),
        )
        return Trainer(task, config, folder, mesh, None, self.progress)


def _student(like: Decoder, trained: Arrays, teacher: Decoder, sizes: Arrays) -> Decoder:
    """Rebuilds the student from its trained attention arrays and the teacher's other weights."""
    own = {name: x * sizes[name] for name, x in trained.items()}
    return with_arrays(like, named_arrays(teacher) | own)


def _loss(
    like: Decoder, trained: Arrays, batch: Batch, remat: bool, teacher: Decoder, sizes: Arrays
) -> tuple[Array, dict[str, Any]]:
    student, real = _student(like, trained, teacher, sizes), batch.segment_ids != 0
    hidden, original = (
        model.hidden_states(batch.tokens, batch.segment_ids, remat=remat).hidden
        for model in (student, teacher)
    )
    loss = jnp.sum(divergences(teacher, hidden, original), where=real)
    return loss, {"loss": loss, "count": real.sum()}
