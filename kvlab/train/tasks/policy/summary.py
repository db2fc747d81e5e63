"""Fits the summary slot, so that each layer's attention after eviction is near the full one.

Every layer is fitted by itself, to the inputs that it has with a full cache, so no gradient passes
through the model. The error is measured after the output projection.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention.cache.moves import repeated
from kvlab.attention.summary import Summary, SummaryWeights, Tokens
from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs.sections import TrainConfig
from kvlab.kernels_pallas.products import einsum
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards, create, follows_mesh
from kvlab.report.progress import progress_bar
from kvlab.retention.base import evicting_layers
from kvlab.retention.policies.learned import SINKS, usual_window
from kvlab.retention.policies.scorer import Scorer, aged
from kvlab.train.loop import Task, Trainer
from kvlab.train.tasks.policy import labels
from kvlab.train.tasks.policy.rows import QuotingRow
from kvlab.train.tasks.token_labels import Batches

_ROWS, _HELD_OUT_ROWS, _EPOCHS = 16, 2, 12
_BUDGET_SHARES = 1 / 16, 1 / 4  # of a row, between which the rows' budgets are spread
_MOMENTS, _QUERIES = 16, 8  # a row is cut at several moments, and a few queries follow each
_USUAL_DECAY, _USUAL_RATING = 1 / 400, -12.0


class Example(NamedTuple):
    """One layer's attention in one row, with the full cache and after eviction."""

    tokens: Tokens  # of a batch of one
    evicted: Bool[Array, "moment group time"]
    positions: Int[Array, "moment query"]
    queries: Float[Array, "moment query head key"]
    unrotated: Float[Array, "moment query head key"]
    kept: Float[Array, "moment query head value"]  # the output over the tokens that stay
    log_sum_exp: Float[Array, "moment query head"]  # of their logits
    full: Float[Array, "moment query head value"]
    weight: Float[Array, ""]  # which makes the error 1 without a summary


def can_have_summary(model: Decoder) -> bool:
    """Returns whether all layers' keys and values have the same shapes, as their weights must."""
    layers = evicting_layers(model).values()
    return len({(x.independent_groups, *x.expanded_shape) for x in layers}) == 1


def fit_summary(
    model: Decoder,
    scorer: Scorer,
    splits: tuple[Sequence[QuotingRow], Sequence[QuotingRow]],
    seed: int,
    run: RunFolder,
    progress: bool,
) -> SummaryWeights:
    """Fits the weights for a finished scorer, given training and held-out rows."""
    mesh, layers = mesh_of(model), evicting_layers(model)
    train, held_out = _spread(splits[0], _ROWS), _spread(splits[1], _HELD_OUT_ROWS)
    steps, rows = _EPOCHS * len(train), [*train, *held_out]
    config = TrainConfig(
        steps=steps,
        batch_size=batch_shards(mesh),
        learning_rate=0.02,
        weight_decay=0.0,
        warmup_steps=steps // 20,
        final_rate_share=0.0,
        val_every=max(steps // 4, 1),
        checkpoint_every=steps,
    )
    examples: list[Example] = []
    grams = None
    if steps not in run.checkpoints.steps():
        shares = np.r_[np.geomspace(*_BUDGET_SHARES, len(train)), [1 / 8] * len(held_out)]
        np.random.default_rng(seed).shuffle(shares[: len(train)])
        with progress_bar("Evicting", len(rows), progress) as show:
            for row, share in zip(rows, shares, strict=True):
                example, grams = _example(model, scorer, row, share, len(examples))
                examples.append(example)
                show(len(examples))

    def stack(indices: Sequence[int | None]) -> Example:
        each = (
            examples[0]._replace(weight=0 * examples[0].weight) if x is None else examples[x]
            for x in indices
        )
        return jax.tree.map(lambda *x: np.stack(x), *each)

    def init() -> SummaryWeights:
        heads, (key_heads, key, value) = model.config.num_heads, layers[min(layers)].expanded_shape
        shapes = [(key_heads, key), (key_heads, value), (key_heads,), (key_heads,)]
        shapes += [(heads,), (heads,), (heads, key), (heads,)]
        return SummaryWeights(*(jnp.zeros((len(layers), *x)) for x in shapes))

    splits_by_index = range(len(train)), range(len(train), len(rows))
    batches = Batches(*splits_by_index, stack, config.batch_size, seed)
    task = Task(
        label="summary",
        shapes=jax.eval_shape(init),
        init=lambda: create(init, mesh),
        loss=remaining_error,
        train_batches=batches.train,
        validation_batches=batches.validation,
        description={},
        tokens_per_row=_MOMENTS * _QUERIES,
        flops_per_token=0,
        fixed=(grams,),
    )
    trained = Trainer(task, config, run, mesh, None, progress).run().model
    return jax.tree.map(np.asarray, _rescaled(jax.tree.map(hosts.fetch, trained)))


def remaining_error(
    raw: SummaryWeights, batch: Example, remat: bool, grams: Float[Array, "layer head value value"]
) -> tuple[Array, dict[str, Array]]:
    """Returns each layer's squared error, as a share of what it is without a summary."""

    def of_layer(weights: SummaryWeights, x: Example, gram: Array) -> Array:
        (_, heads, _, key), value = x.tokens.keys.shape, x.tokens.values.shape[3]
        empty = Summary.empty(len(x.evicted), heads, key, value, jnp.float32)
        summary = empty.absorbing(weights, x.tokens, x.evicted)
        logits = summary.logits(weights, x.queries, x.unrotated, x.positions)
        return x.weight * _squared(summary.mixed_into(x.kept, logits, x.log_sum_exp) - x.full, gram)

    errors = jax.vmap(jax.vmap(of_layer), (None, 0, None))(_rescaled(raw), batch, grams)
    return errors.sum(), {"loss": errors.sum(), "count": jnp.sum(batch.weight > 0)}


def _rescaled(raw: SummaryWeights) -> SummaryWeights:
    """Maps weights that start at 0 and learn at one rate to those that the policy uses."""
    mass_gain = 1 + raw.mass_gain
    centring = mass_gain * repeated(raw.by_rating, mass_gain.shape[1], 1) * _USUAL_RATING
    return SummaryWeights(
        by_key=4 * raw.by_key,
        by_value=4 * raw.by_value,
        by_rating=raw.by_rating,
        decay=_USUAL_DECAY * jnp.exp(raw.decay),
        gain=1 + raw.gain,
        mass_gain=mass_gain,
        probe=raw.probe,
        bias=4 * raw.bias - centring,
    )


def _squared(error: Float[Array, "moment query head value"], gram: Array) -> Array:
    return jnp.sum(einsum("mqhv,hvu->mqhu", error, gram, jnp.float32) * error)


def _example(
    model: Decoder, scorer: Scorer, row: QuotingRow, share: float, number: int
) -> tuple[Example, np.ndarray]:
    """Returns all layers' examples, stacked, and the Gram matrices of their output projections."""
    length, groups = len(row.tokens), next(iter(evicting_layers(model).values())).independent_groups
    budget, queries = max(int(share * length), 2 * SINKS), min(_QUERIES, length // 8)
    window = usual_window(budget)
    spare = (budget - SINKS - window) * np.asarray(scorer.shares) / np.mean(scorer.shares)
    capacities = (SINKS + window + spare).astype(np.int32)
    moments = np.random.default_rng(number).integers(budget, length - queries, _MOMENTS)
    positions = moments[:, None] + np.arange(queries)
    features, terms = labels.forward(model, row.tokens[None])
    each = [
        _of_layer(scorer.of_layer(i), features[:, i], x, positions, window, capacities[i], groups)
        for i, x in enumerate(terms)
    ]
    each, grams = jax.tree.map(hosts.fetch, (each, [x.gram for x in terms]))
    return jax.tree.map(lambda *x: np.stack(x), *each), np.stack(grams)


@functools.partial(jax.jit, static_argnums=6)
@follows_mesh
def _of_layer(
    scorer: Scorer,
    features: Array,
    terms: labels.LayerTerms,
    positions: Int[Array, "moment query"],
    window: Any,
    capacities: Int[Array, " group"],
    groups: int,
) -> Example:
    (time, key_heads, _), heads = terms.keys.shape, terms.queries.shape[1]
    ratings, index, now = scorer.rate(features).T, jnp.arange(time), positions[:, :1, None]
    scores = aged(ratings, scorer.decay[:, None], now - index)
    scores = jnp.where((index < SINKS) | (index >= now - window), jnp.inf, scores)
    ranks = jnp.argsort(jnp.argsort(jnp.where(index < now, -scores, jnp.inf)))
    evicted = (index < now) & (ranks >= capacities[:, None])
    queries, keys = terms.queries[positions], terms.keys.swapaxes(0, 1)
    logits = einsum("mqhk,hsk->mqhs", queries, repeated(keys, heads, 0), jnp.float32)
    logits = jnp.where(index <= positions[..., None, None], logits, -jnp.inf)

    def attend(logits: Array) -> tuple[Array, Array]:
        total = jax.nn.logsumexp(logits, axis=3)
        total = total if terms.sinks is None else jnp.logaddexp(total, terms.sinks.ravel())
        weights = jnp.exp(logits - total[..., None])
        return einsum("mqhs,hsv->mqhv", weights, terms.values, jnp.float32), total

    full, _ = attend(logits)
    kept, total = attend(jnp.where(repeated(evicted, heads, 1)[:, None], -jnp.inf, logits))
    error = _squared(kept - full, terms.gram)
    whole = (x[None].astype(jnp.bfloat16) for x in (keys, terms.values[:: heads // key_heads]))
    tokens = Tokens(*whole, ratings[None], jnp.broadcast_to(index, (1, groups, time)))  # type: ignore[call-arg]
    asked = (x.astype(jnp.bfloat16) for x in (queries, terms.unrotated[positions]))
    weight = jnp.where(error > 0, 1 / (error + 1e-6 * _squared(full, terms.gram)), 0)
    return Example(tokens, evicted, positions, *asked, kept, total, full, weight)  # type: ignore[call-arg]


def _spread(rows: Sequence[QuotingRow], count: int) -> list[QuotingRow]:
    """Returns up to `count` rows from all through the text, whose kinds come in runs."""
    return [rows[x] for x in np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]
