"""Trains a decoder to predict the next token."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax import Array

from kvlab.checkpoints.models import describe
from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.configs.fields import check_seed
from kvlab.data.corpus import Batch, Corpus, load_corpus
from kvlab.model.block import count_params
from kvlab.model.decoder import Decoder, abstract_model, build
from kvlab.model.losses import token_losses
from kvlab.train.loop import Metrics, Task, train

# These leave a run's result as it is, to rounding, so they may change when it resumes.
_FREE_SETTINGS = {
    *("train.microbatches", "train.remat", "train.log_every", "train.val_every"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
}


def _fixed_settings(config: Config) -> dict[str, Any]:
    settings = io.flatten(io.to_dict(config))
    return {key: value for key, value in settings.items() if key not in _FREE_SETTINGS}


DEFAULT_SETTINGS = _fixed_settings(Config())


@dataclass(frozen=True)
class Run:
    step: int
    val_loss: float  # nats per token
    params: int
    out: Path | None
    model: Decoder = field(repr=False)
    metrics: list[Metrics] = field(repr=False)


def fit(
    config: Config | str | Path,
    data: str | Path | None = None,
    *,
    attention: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    checkpoint_every: int | None = None,
    dtype: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    progress: bool = True,
) -> Run:
    """Trains a language model. The same call with the same `out` resumes it.

    Args:
        config: A config, a preset's name, or a YAML file.
        data: A text or JSONL file, a folder or a glob. By default, Python's standard library.
        attention, steps, batch_size, checkpoint_every, dtype: Change those settings.
        settings: Changes any others, such as `{"lrkv.key_rank": 4}`.
        seed: Of the weights and of the order of the batches.
        out: The folder for checkpoints and metrics. With None, nothing is written.
        progress: Whether to show progress on standard error.
    """
    named = {
        "attention": attention,
        "dtype": dtype,
        "train.steps": steps,
        "train.batch_size": batch_size,
        "train.checkpoint_every": checkpoint_every,
    }
    config = io.resolve(config, io.flatten(settings or {}) | io.given(named))
    return Job(config, load_corpus(data, config), seed, out).run(progress)


class Job:
    """A run that has passed every check. Nothing is compiled or written until `run`."""

    def __init__(self, config: Config, corpus: Corpus, seed: int, out: str | Path | None) -> None:
        check_seed(seed)
        vocab_size = max(config.vocab_size, corpus.tokenizer.vocab_size)
        self.config = dataclasses.replace(config, vocab_size=vocab_size)
        self.corpus, self.seed = corpus, seed
        self.params = count_params(abstract_model(self.config))
        self.folder = None
        if out is not None:
            self.folder = RunFolder(out, identity(self.config, corpus, seed), DEFAULT_SETTINGS)

    def run(self, progress: bool) -> Run:
        config, corpus, settings = self.config, self.corpus, self.config.train
        rows = settings.batch_size // settings.microbatches
        name = config.attention if isinstance(config.attention, str) else "+".join(config.attention)
        task = Task(
            label=f"{name}, seed {self.seed}",
            init=lambda: build(config, self.seed, tokenizer=corpus.tokenizer),
            loss=next_token_loss,
            train_batches=lambda start: corpus.train_batches(settings.batch_size, self.seed, start),
            validation_batches=lambda: corpus.validation_batches(rows, settings.val_tokens),
            describe=describe,
        )
        outcome = train(task, settings, self.folder, progress)
        out = self.folder.path if self.folder else None
        return Run(
            settings.steps, outcome.val_loss, self.params, out, outcome.model, outcome.metrics
        )


def identity(config: Config, corpus: Corpus, seed: int) -> dict[str, Any]:
    """All that decides a run's result."""
    return _fixed_settings(config) | {"seed": seed, "data_hash": corpus.fingerprint[:16]}


def next_token_loss(model: Decoder, batch: Batch, remat: bool) -> tuple[Array, dict[str, Array]]:
    hidden, _, taps = model.hidden_states(
        batch.tokens, batch.segment_ids, remat=remat, taps=["balance_loss"]
    )
    loss = jnp.sum(token_losses(model, hidden, batch.targets), where=batch.scored)
    sums = {"loss": loss, "count": jnp.sum(batch.scored)}
    if layers := list(taps["balance_loss"].values()):
        sums["balance_loss"] = jnp.sum(jnp.stack(layers).mean(0) * batch.scored.sum(axis=1))
    return loss + model.config.moe.balance_weight * sums.get("balance_loss", 0), sums
