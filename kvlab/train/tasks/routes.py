"""`train_routes`: trains ExpertFlow's predictor of the experts that each token is routed to."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_seed
from kvlab.data.sources import Locations, as_locations, find_source
from kvlab.data.windows import cut_windows
from kvlab.errors import KvlabError
from kvlab.inference import recording
from kvlab.inference.context import context_limit
from kvlab.inference.engine import Engine
from kvlab.io import files
from kvlab.io.array_files import DamagedArrays
from kvlab.model.block import count_params
from kvlab.model.decoder import Decoder
from kvlab.model.moe.offloading import mixtures
from kvlab.offload.predictor import WINDOW, RoutePredictor, new_predictor, save_route_predictor
from kvlab.offload.traces import Routed, Trace, read_trace, write_trace
from kvlab.report import display
from kvlab.train.loop import Task, Trainer

_HELD_OUT_EVERY = 10  # one sequence in this many
_BATCH_SIZE = 32
_MAX_SEQUENCE = 256  # tokens


@dataclass(frozen=True)
class RouteRun(display.Shown):
    """The result of `train_routes`: the predictor's recall, beside that of two baselines."""

    recall: float  # on held-out text: the share of a token's k experts that are in the top k
    frequent_recall: float  # of always guessing each layer's most frequent experts
    early_router_recall: float | None  # of applying each router to the previous layer's state
    tokens: int
    params: int
    out: Path


def train_routes(
    model: Decoder | str | Path,
    data: Locations | Trace,
    out: str | Path,
    *,
    max_tokens: int = 100_000,
    epochs: int = 10,
    learning_rate: float = 2e-3,
    text_field: str = "text",
    encoding: str = "utf-8",
    expert_slots: int | None = None,
    seed: int = 0,
    accept_new_tokens: bool = False,
    progress: bool = True,
) -> RouteRun:
    """Records a model's expert routing, and trains a predictor of it. Both stages can resume.

    Args:
        data: Text as for `fit`, or .safetensors traces from `record_routes`.
        out: The output folder, to pass to `generate` as `route_predictor`.
        max_tokens: How much of the text to read, from its start.
        expert_slots: Offloads experts as in `generate`, for a model too large for the device.
        accept_new_tokens: As for `fit`.
        epochs, learning_rate, seed: The passes over the routes, the learning rate, and the seed.
        Others: As for `perplexity`.
    """
    check_seed(seed)
    check_count("max_tokens", max_tokens)
    check_count("epochs", epochs)
    reading = {"text_field": text_field, "encoding": encoding}
    settings = io.from_dict({"train.learning_rate": learning_rate, "data": reading})
    out = files.as_path(out)
    engine = Engine.of(model, expert_slots=expert_slots)
    mixtures(model := engine.model)  # refuses a dense model
    fingerprint = model.fingerprint()
    trace = _given_trace(data, fingerprint)
    if trace:
        texts = [x.tokens for x in trace.sequences]
    else:
        assert not isinstance(data, Trace)
        documents = find_source(data, settings.data).documents()
        context = int(min(model.config.position_limit, context_limit(model), _MAX_SEQUENCE))
        windows = cut_windows(model.require_tokenizer(), documents, context, max_tokens)
        texts = [x for x in windows if len(x)]
    if len(texts) < 2:
        raise KvlabError(
            "Training needs two sequences, since one is held out. Add text or prompts, or "
            "raise --max-tokens."
        )
    identity = {
        "task": "routes",
        "model": fingerprint,
        "data": files.digest([x.tolist() for x in texts]),
    }
    folder = RunFolder(out, identity, {}, accept_new_tokens)
    with folder.claim():
        trace = trace or _recorded(engine, texts, folder.path, progress)
        train = [x for n, x in enumerate(trace.sequences) if n % _HELD_OUT_EVERY]
        held_out = replace(trace, sequences=trace.sequences[::_HELD_OUT_EVERY])
        steps = max(epochs * sum(len(x.tokens) for x in train) // (_BATCH_SIZE * WINDOW), 1)
        config = replace(
            settings.train,
            steps=steps,
            batch_size=_BATCH_SIZE,
            weight_decay=0.1,
            val_every=max(steps // 5, 1),
        )
        stage = {"steps": steps, "rate": learning_rate, "seed": seed}
        run = RunFolder(folder.path / f"training-{files.digest(stage)}", stage, {})
        task = _task(model, fingerprint, train, held_out.sequences, seed)
        predictor = Trainer(task, config, run, None, None, progress).run().model
        save_route_predictor(predictor, folder.path)
    scores = recalls(recording.with_predictions(held_out, model, predictor, progress), train)
    return RouteRun(*scores, sum(map(len, texts)), count_params(predictor), folder.path)


def _given_trace(data: Locations | Trace, fingerprint: str) -> Trace | None:
    """Joins the traces that `data` names into one. Returns None if it names text."""
    if isinstance(data, Trace):
        traces = [data]
    else:
        locations = as_locations(data)
        traces = [read_trace(x) for x in locations if str(x).endswith(".safetensors")]
        if not traces:
            return None
        if len(traces) < len(locations):
            raise KvlabError("--data mixes route traces with text. Give only one of the two kinds.")
    if any(trace.model != fingerprint for trace in traces):
        raise KvlabError("The trace is of another model. Record one with kvlab record-routes.")
    return replace(traces[0], sequences=[x for trace in traces for x in trace.sequences])


def recalls(trace: Trace, train: Sequence[Routed]) -> tuple[float, float, float | None]:
    """Returns the recall of the predictor, of the most frequent experts, and of early routers.

    If the trace has generated tokens, only those count, since a chat template is easy to memorise.
    """
    held_out, train = _generated(trace.sequences), _generated(train)
    routes, early, probabilities = (
        np.concatenate([getattr(x, name) for x in held_out])
        for name in ("routes", "early", "chances")
    )

    def recall(guess: np.ndarray) -> np.ndarray:
        return (routes[..., None] == guess[..., None, :]).any(axis=-1)

    def best(scores: np.ndarray) -> np.ndarray:
        return np.argsort(-scores, axis=-1)[..., : routes.shape[-1]]

    early_recall = float(recall(early)[:, 1:].mean()) if routes.shape[1] > 1 else None
    usual = _frequencies(train, trace.experts)
    predictor_recall = float(recall(best(probabilities)).mean())
    return predictor_recall, float(recall(best(usual)).mean()), early_recall


def _generated(sequences: Sequence[Routed]) -> Sequence[Routed]:
    """Returns the generated part of each sequence, or the sequences whole if none has one."""

    def cut(x: Routed) -> Routed:
        by_token = {name: y for name, y in x._asdict().items() if np.ndim(y)}
        return x._replace(**{name: y[x.prompt_length :] for name, y in by_token.items()})

    return [cut(x) for x in sequences if len(x.tokens) > x.prompt_length] or sequences


def _frequencies(sequences: Sequence[Routed], experts: int) -> np.ndarray:
    """Returns the fraction of tokens routed to each expert, as [layer, expert]."""
    routes = np.concatenate([x.routes for x in sequences]).swapaxes(0, 1)
    return np.array([np.bincount(x.ravel(), minlength=experts) / len(x) for x in routes])


def _recorded(engine: Engine, texts: list[np.ndarray], folder: Path, progress: bool) -> Trace:
    """Returns the trace saved in `folder`, first recording it if it is not that of `texts`."""
    if files.is_file(path := folder / "routes.safetensors"):
        try:
            trace = read_trace(path)
            if [x.tokens.tolist() for x in trace.sequences] == [x.tolist() for x in texts]:
                return trace
        except DamagedArrays:
            logging.getLogger("kvlab").warning("%s is damaged, and is recorded again.", path)
    trace = recording.read_all_routes(engine, texts, list(map(len, texts)), progress)
    write_trace(trace, path)
    return trace


def _task(
    model: Decoder, fingerprint: str, train: list[Routed], held_out: list[Routed], seed: int
) -> Task:
    def joined(sequences: list[Routed]) -> tuple[np.ndarray, np.ndarray]:
        """Concatenates the sequences, padding each on the left with -1 as in inference."""
        tokens, routes = zip(*((x.tokens, x.routes) for x in sequences), strict=True)
        return (
            np.concatenate([np.pad(x, (WINDOW - 1, 0), constant_values=-1) for x in tokens]),
            np.concatenate([np.pad(x, ((WINDOW - 1, 0), (0, 0), (0, 0))) for x in routes]),
        )

    def train_batches(start: int, rows: Sequence[int]) -> Iterator[Any]:
        tokens, routes = joined(train)
        for step in itertools.count(start):
            firsts = np.random.default_rng([seed, step]).integers(
                len(tokens) - WINDOW + 1, size=(_BATCH_SIZE, 1)
            )
            yield tokens[firsts + np.arange(WINDOW)], routes[firsts + np.arange(WINDOW)]

    def validation_batches(size: int, rows: Sequence[int]) -> Iterator[Any]:
        tokens, routes = joined(held_out)
        for first in range(0, len(tokens), size * WINDOW):
            index = first + np.arange(size * WINDOW).reshape(size, WINDOW)
            index *= index < len(tokens)  # the first token is padding
            yield tokens[index], routes[index]

    def init() -> RoutePredictor:
        predictor = new_predictor(model, fingerprint, seed)
        usual = np.clip(_frequencies(train, predictor.experts), 1e-3, 1 - 1e-3).ravel()
        predictor.outward.bias = nnx.Param(jnp.log(usual / (1 - usual)))
        predictor.outward.kernel[...] *= 0.1
        return predictor

    shapes = jax.eval_shape(lambda: new_predictor(model, fingerprint, seed))
    return Task(
        label="Route predictor",
        shapes=shapes,
        init=init,
        loss=_cross_entropy,
        train_batches=train_batches,
        validation_batches=validation_batches,
        description={},
        tokens_per_row=WINDOW,
        flops_per_token=6 * count_params(shapes),
        fixed=(model.embedding.get_value(),),
    )


def _cross_entropy(
    predictor: RoutePredictor, batch: Any, remat: bool, table: Array
) -> tuple[Array, dict[str, Array]]:
    tokens, routes = batch
    logits = predictor.logits(predictor.mix(predictor.embed(table, tokens)))
    chosen = jax.nn.one_hot(routes, predictor.experts).sum(axis=-2)
    losses = optax.sigmoid_binary_cross_entropy(logits, chosen).mean(axis=(2, 3))
    loss = jnp.sum(losses, where=tokens >= 0)
    return loss, {"loss": loss, "count": jnp.sum(tokens >= 0)}
