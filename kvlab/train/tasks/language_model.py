"""`fit`: trains a decoder on next-token prediction, from scratch or from a pretrained model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kvlab.checkpoints.own_format import describe
from kvlab.checkpoints.run_folder import RunFolder, stored_identity
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.configs.fields import check_seed
from kvlab.configs.sections import TrainConfig
from kvlab.data import recall
from kvlab.data.corpus import Batch, Corpus, load_corpus
from kvlab.data.sources import Locations
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.errors import KvlabError
from kvlab.io.files import as_path, digest
from kvlab.model.block import count_params
from kvlab.model.building import abstract_model, enable_compilation_cache, initialised
from kvlab.model.decoder import Decoder
from kvlab.model.losses import total_loss
from kvlab.model.mesh import check_batch, mesh_for
from kvlab.model.ranks import rank_settings, ranks_of, truncated
from kvlab.model.size import model_size, pinned_mlp_widths, training_flops
from kvlab.model.stacking import stacked_shapes
from kvlab.model.weight_dtypes import check_weight_dtype
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike, defaults_to_ambient_mesh
from kvlab.parallel.sharding import weight_shardings
from kvlab.report import display, plots
from kvlab.train.log import Metrics, Tracker
from kvlab.train.loop import Task, Trainer
from kvlab.train.tasks.lora import LEARNING_RATE as LORA_LEARNING_RATE
from kvlab.train.tasks.lora import Lora
from kvlab.train.tasks.memory import require_training_memory
from kvlab.train.tasks.pretrained import Pretrained
from kvlab.train.tasks.ranks import check_searchable, search_ranks, search_steps, write_rank_plot

# These settings affect a run's result only by rounding, so they may change when it resumes.
FREE_SETTINGS = {
    *("train.microbatch_size", "train.remat", "train.log_every", "train.val_every"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.peak_tflops", "data.tfds_dir"),
    "train.scan",
    *("sampling.min_p", "sampling.suppress_tokens", "sampling.begin_suppress_tokens"),
    *("sampling.min_new_tokens", "sampling.stop_strings", "sampling.unsupported"),
    *("data.encoding", "data.skip_long_chats"),  # these act only through the hash of the tokens
}


def _fixed_settings(config: Config) -> dict[str, Any]:
    settings = io.flatten(io.to_dict(config))
    return {key: value for key, value in settings.items() if key not in FREE_SETTINGS}


def fixed_train_settings(train: TrainConfig) -> dict[str, Any]:
    """Returns the `train.` settings that decide a result. Their hash names stored folders."""
    unused = FREE_SETTINGS | (set() if train.decay == "wsd" else {"train.decay_share"})
    return {name: x for key, x in vars(train).items() if (name := f"train.{key}") not in unused}


DEFAULT_SETTINGS = _fixed_settings(Config())
# A model's own values of these settings were meant for other data.
_FOR_NEW_DATA = {"data.weights": [], "data.encoding": "utf-8", "data.skip_long_chats": False}
_MIN_SCANNED_LAYERS = 12  # fewer compile quickly, and XLA runs them faster unrolled


@dataclass(frozen=True)
class Run(display.Shown):
    """The result of `fit`: the trained model, its validation loss and its logged metrics."""

    step: int
    val_loss: float  # nats per token
    params: int
    out: Path | None
    model: Decoder = field(repr=False)
    metrics: list[Metrics] = field(repr=False)

    def _illustrated(self) -> str:
        figure, (ax,) = plots.panels(1)
        colour = plots.colour(_name(self.model.config))
        for key, label, style in (("loss", "Training", "-"), ("val_loss", "Validation", "o")):
            rows = [row for row in self.metrics if key in row]
            ax.plot([x["step"] for x in rows], [x[key] for x in rows], style, c=colour, label=label)
        ax.set(xlabel="Step", ylabel="Loss (nats per token)")
        ax.legend(frameon=False)
        return plots.img(figure)


@defaults_to_ambient_mesh
def fit(
    config: Config | str | Path | None = None,
    data: Locations | None = None,
    *,
    data_weights: Sequence[float] | None = None,
    encoding: str | None = None,
    model: Decoder | str | Path | None = None,
    tokenizer: str | Path | None = None,
    add_bos_token: bool | None = None,
    attention: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    checkpoint_every: int | None = None,
    learn_ranks: bool | None = None,
    lora_rank: int | None = None,
    dtype: str | None = None,
    weight_dtype: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    mesh: MeshLike | None = None,
    wandb: str | None = None,
    accept_new_tokens: bool = False,
    progress: bool = True,
) -> Run:
    """Trains a language model. The same call with the same `out` resumes it.

    Args:
        config: A config, a preset's name, or a YAML file.
        data: A text or JSONL file, a folder, a glob, "tfds:NAME" or a folder from `tokenize`, or a
            list of them. For a new model, the default is Python's standard library. Each document
            ends with the EOS token. Records may be chats: `messages`, or `prompt` and `completion`,
            as lists of messages or as text. A chat's `tools` and `chat_template_kwargs` go to the
            template.
        data_weights: Mixes several `data`, so that each gives this share of the rows. Without
            weights, plain texts are concatenated, and a list with token files or chats is mixed by
            size.
        encoding: Of text files without a byte-order mark. By default UTF-8.
        model: A model to start from, or whatever `load` takes. It is left unchanged. Its config
            applies, changed by what `config` and the other arguments state.
        tokenizer: A hub name, a folder or a tokenizer.json, instead of the config's or model's.
        add_bos_token: Whether each document starts with the BOS token, as for `load`.
        attention, steps, batch_size, checkpoint_every, dtype: Override those config settings.
        learn_ranks: Learns how to divide LRKV's total rank among the layers' keys and values.
        lora_rank: Freezes `model`, and trains an adapter of this rank on its linear layers. The
            learning rate then defaults to 2e-4. A base from the hub is pinned to its commit, and
            one that is a run or only in memory is copied into `out`.
        weight_dtype: Quantises the frozen weights under that adapter, as `load` does.
        settings: Overrides any other settings, such as `{"lrkv.key_rank": 4}`.
        seed: Determines the initial weights and the order of the batches.
        out: The folder for checkpoints and metrics, which may be in gs://. None saves nothing. If a
            "wsd" run is extended, its earlier model stays in checkpoints/ended-at-STEPS-STEPS.
        mesh: Such as "data=2,fsdp=4". By default, the mesh set by `jax.set_mesh`, or else FSDP
            over all devices.
        wandb: A Weights & Biases project to log to.
        accept_new_tokens: Resumes a run from an older kvlab, though its data now gives corrected
            tokens.
        progress: Whether to show progress on standard error.
    """
    named = {
        "attention": attention,
        "dtype": dtype,
        "data.weights": data_weights,
        "data.encoding": encoding,
        "train.steps": steps,
        "train.batch_size": batch_size,
        "train.checkpoint_every": checkpoint_every,
        "train.learn_ranks": learn_ranks,
    }
    changes = io.combine(settings, named)
    if isinstance(config, Decoder):
        raise KvlabError("To fine-tune a model, pass it as `model=`, and not as the config.")
    if not isinstance(wandb, str | None):
        raise KvlabError(f"`wandb` takes a project's name, not {wandb!r:.40}.")
    if model is None and (lora_rank is not None or weight_dtype):
        raise KvlabError("--lora-rank and --weight-dtype are for fine-tuning. Give a --model.")
    if lora_rank is None:
        _refuse_quantised(weight_dtype)
    out, start, lora = None if out is None else as_path(out), None, None
    if model is not None:
        resumed = stored_identity(out)
        # Without `data`, a stored run resumes only if its hash shows that it had none either.
        if data is None and (accept_new_tokens or not resumed):
            raise KvlabError("There is nothing to fine-tune on. Give text or chats as --data.")
        stated = (io.stated(config) if config else {}) | changes
        if lora_rank is not None:
            loading = {"dtype": stated.get("dtype"), "weight_dtype": weight_dtype}
            lora = Lora.on(model, lora_rank, tokenizer=tokenizer, mesh=mesh or "auto", **loading)
            model, tokenizer = lora.model, None if lora.is_own else tokenizer
            stated = {"train.learning_rate": LORA_LEARNING_RATE} | stated
        start = Pretrained(model, tokenizer, mesh or "auto")
        _refuse_quantised(None if lora else start.weight_dtype)
        config = start.config(_FOR_NEW_DATA | stated, resumed)
    elif config is not None:
        config = io.resolve(
            config, changes | ({"data.tokenizer": str(tokenizer)} if tokenizer else {})
        )
    else:
        raise KvlabError("Name a preset such as tiny, a YAML file, or a --model to start from.")
    if config.train.learn_ranks and (start or not config.lrkv_ranks):
        raise KvlabError(
            "Ranks are learned for a new model with --attention lrkv. For a trained one, use "
            "kvlab compress --ranks learned."
        )
    mesh = training_mesh(config, mesh)
    chosen = start.tokenizer if start else None
    if add_bos_token is not None:
        if recall.task_named(data):
            raise KvlabError(f"{data} is token ids, which take no BOS. Leave that option out.")
        chosen = (chosen or load_tokenizer(config.data.tokenizer)).with_options(add_bos_token)
    corpus = load_corpus(data, config, chosen)
    job = TrainingJob(config, corpus, seed, out, mesh, start, accept_new_tokens, lora)
    return job.run(progress, wandb)


def _refuse_quantised(weight_dtype: str | None) -> None:
    if check_weight_dtype(weight_dtype):
        raise KvlabError(
            f"{weight_dtype} weights cannot be trained. Train an adapter over them with "
            "--lora-rank, or start from the model as it was before quantisation."
        )


def training_mesh(config: Config, mesh: MeshLike | None) -> Mesh | None:
    """Returns the mesh to train on, or None for one device, and checks that the batch divides."""
    made = mesh_for(config, mesh or "auto")
    check_batch(config.train.batch_size, config.context, made)
    return made


class TrainingJob:
    """A validated training run. Nothing is compiled or written until `run` is called."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        seed: int,
        out: str | Path | None,
        mesh: Mesh | None,
        start: Pretrained | None = None,
        accept_new_tokens: bool = False,
        lora: Lora | None = None,
        name: str | None = None,
    ) -> None:
        self.name = name or _name(config)  # in the progress bar and in wandb
        check_seed(seed)
        enable_compilation_cache()
        vocab_size = max(config.vocab_size, 0 if start else corpus.tokenizer.vocab_size)
        self.config = dataclasses.replace(config, vocab_size=vocab_size)
        self.corpus, self.seed, self.mesh, self.start, self.lora = corpus, seed, mesh, start, lora
        self.shapes = abstract_model(self.config, corpus.tokenizer)
        if config.train.learn_ranks and config.lrkv_ranks:
            check_searchable(config, config.train)
        self.shapes.check_inputs(np.array([[corpus.largest_id]]))
        this_run = identity(self.config, corpus, seed)
        this_run |= {"initial_weights_hash": start.fingerprint} if start else {}
        this_run |= lora.identity if lora else {}
        if len(set(hosts.gather(digest(this_run, 32)))) > 1:
            raise KvlabError("The hosts differ in their settings or data. Run one command on all.")
        with hosts.together():
            self._identity, self._extends = this_run, _shorter_run(config.train, out)
            steps = {"train.steps": (self._extends or config.train).steps}
            self.folder = None
            if out:
                self.folder = RunFolder(out, this_run | steps, DEFAULT_SETTINGS, accept_new_tokens)
        if not (self.folder and config.train.steps in self.folder.checkpoints.steps()):
            require_training_memory(self.shapes, mesh, lora)

    def run(self, progress: bool, wandb: str | None = None) -> Run:
        if self.folder and (shorter := self._extends):
            name = f"ended-at-{shorter.steps}"
            self.folder.extend(self._identity, shorter.last_stable_step or 0, name)
        task = self._task(self.shapes, functools.partial(self._init, self.shapes))
        if self.lora:
            if self.folder:
                with self.folder.claim():
                    self.lora.keep_base(self.folder.path)
            task = self.lora.task(task, self.seed, self.mesh)
        trainer = Trainer(task, self.config.train, self.folder, self.mesh, None, progress)
        earlier: list[Metrics] = []
        if self.config.train.learn_ranks and self.config.lrkv_ranks:
            trainer, earlier = self._after_rank_search(trainer)
        shapes = self.shapes if self.lora else trainer.task.shapes
        tracker = self._tracker(wandb, shapes.config) if wandb else None
        outcome = dataclasses.replace(trainer, tracker=tracker).run()
        if earlier and self.folder:
            write_rank_plot(shapes.config, self.folder.path)
        out, metrics = self.folder.path if self.folder else None, earlier + outcome.metrics
        steps, params = self.config.train.steps, count_params(shapes)
        model = (
            self.lora.trained(task, outcome.model, self.mesh, out) if self.lora else outcome.model
        )
        return Run(steps, outcome.val_loss, params, out, model, metrics)

    def _after_rank_search(self, trainer: Trainer) -> tuple[Trainer, list[Metrics]]:
        """Learns the ranks, and returns the trainer for the remaining steps and the metrics."""
        start = ranks_of(self.config)
        used = np.array(self.config.layer_variants)[:, None] == "lrkv"
        used = used & [not self.config.lrkv.whole_keys, True]
        max_ranks = used * np.full_like(start, min(2 * start.max(), self.config.head_dim))
        changes = (
            pinned_mlp_widths(self.config) | rank_settings(max_ranks) | {"train.learn_ranks": False}
        )
        wide = abstract_model(io.resolve(self.config, changes), self.corpus.tokenizer)
        task = self._task(wide, functools.partial(self._init, wide))
        search, ranks = search_ranks(dataclasses.replace(trainer, task=task), wide.config, start)
        model = truncated(search.model, ranks)
        model = jax.device_put(model, weight_shardings(model, self.mesh))
        task = self._task(abstract_model(model.config, model.tokenizer), lambda: model)
        first_step = search_steps(trainer.config, self.folder)
        return dataclasses.replace(trainer, task=task, first_step=first_step), search.metrics

    def _task(self, shapes: Decoder, init: Callable[[], Decoder]) -> Task:
        corpus, settings = self.corpus, self.config.train
        return Task(
            label=f"{self.name}, seed {self.seed}",
            shapes=shapes,
            init=init,
            loss=next_token_loss,
            train_batches=functools.partial(corpus.train_batches, settings.batch_size, self.seed),
            validation_batches=functools.partial(corpus.validation_batches, settings.val_tokens),
            description=describe(shapes),
            tokens_per_row=self.config.context,
            flops_per_token=training_flops(shapes),
            stacked=None if settings.learn_ranks else scanned(shapes),
        )

    def _init(self, shapes: Decoder) -> Decoder:
        if self.start:
            return self.start.build(shapes.config, self.corpus.tokenizer, self.mesh)
        return initialised(shapes, self.seed, self.mesh)

    def _tracker(self, project: str, config: Config) -> Tracker:
        facts = {"seed": self.seed, "corpus": self.corpus.name}
        facts |= dataclasses.asdict(model_size(config))
        return Tracker(project, io.to_dict(config) | facts, config.lrkv_ranks)


def scanned(shapes: Decoder) -> Decoder | None:
    """Returns an abstract model's stacked layout, if its config has training scan the layers."""
    scan = shapes.config.train.scan
    is_deep = shapes.config.num_layers >= _MIN_SCANNED_LAYERS
    return stacked_shapes(shapes) if scan or (scan is None and is_deep) else None


def _shorter_run(train: TrainConfig, out: str | Path | None) -> TrainConfig | None:
    """Returns the settings of the run in `out`, if this run extends its WSD schedule."""
    if out is None or train.decay != "wsd":
        return None
    steps = stored_identity(as_path(out)).get("train.steps")
    if not (isinstance(steps, int) and 0 < steps < train.steps):
        return None
    shorter = dataclasses.replace(train, steps=steps)
    if shorter.warmup != train.warmup:
        raise KvlabError(
            f"The run in {out} was too short for its whole warm-up, so it cannot be extended. "
            "Choose another --out."
        )
    return shorter


def _name(config: Config) -> str:
    name = config.attention
    return name if isinstance(name, str) else "+".join(dict.fromkeys(name))


def identity(config: Config, corpus: Corpus, seed: int) -> dict[str, Any]:
    """Returns everything that determines a run's result, which must match for it to resume."""
    return _fixed_settings(config) | {"seed": seed} | corpus.identity


def next_token_loss(model: Decoder, batch: Batch, remat: bool) -> tuple[Array, dict[str, Array]]:
    """Returns the summed cross-entropy plus any expert load-balancing loss, and summed metrics."""
    hidden, _, taps = model.hidden_states(
        batch.tokens, batch.segment_ids, remat=remat, taps=["balance_loss"], padding_is_last=True
    )
    loss = total_loss(model, hidden, batch.targets, batch.scored)
    sums = {"loss": loss, "count": jnp.sum(batch.scored)}
    if layers := list(taps["balance_loss"].values()):
        sums["balance_loss"] = jnp.sum(jnp.stack(layers).mean(0) * batch.scored.sum(axis=1))
    return loss + model.config.moe.balance_weight * sums.get("balance_loss", 0), sums
