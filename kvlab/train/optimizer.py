"""Builds the optimiser: AdamW or Muon, with a learning-rate schedule and gradient clipping."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kvlab.configs.sections import TrainConfig
from kvlab.model.weights import named_arrays
from kvlab.parallel.sharding import STACKED, name_of


def rate_share(config: TrainConfig) -> Callable[[Any], Any]:
    """Returns the schedule that maps steps taken to a fraction of the peak learning rate."""
    warmup, stable = config.warmup, config.last_stable_step or 0
    rest, final = max(config.steps - warmup - 1, 1), config.final_rate_share
    decay = {
        "cosine": optax.cosine_decay_schedule(1.0, rest, final),
        "linear": optax.linear_schedule(1.0, final, rest),
        "constant": optax.constant_schedule(1.0),
        "wsd": lambda count: jnp.interp(
            count + warmup + 1, jnp.array([stable, config.steps]), jnp.array([1.0, final])
        ),
    }[config.decay]
    return optax.join_schedules([lambda count: (count + 1) / max(warmup, 1), decay], [warmup])


def init_optimizer(config: TrainConfig, model: Any, steps_taken: int = 0) -> Any:
    """Returns a new optimiser state, whose step counters start at `steps_taken`."""

    def count(path: jax.tree_util.KeyPath, x: Any) -> Any:
        return x + steps_taken if name_of(path).endswith("count") else x

    return jax.tree.map_with_path(count, make_optimizer(config).init(named_arrays(model)))


def make_optimizer(config: TrainConfig) -> Any:
    """Returns the optimiser for a dict of named arrays. Only matrices get weight decay."""
    share = rate_share(config)

    def matrices(weights: Mapping[str, Any]) -> dict[str, bool]:
        axes = {n: getattr(x, "ndim", 0) - bool(STACKED.search(n)) for n, x in weights.items()}
        # The experts' biases have an axis of experts.
        return {name: count > 1 and not name.endswith("_bias") for name, count in axes.items()}

    optimizer = optax.adamw(
        lambda count: config.learning_rate * share(count),
        config.beta1,
        config.beta2,
        weight_decay=config.weight_decay,
        mask=matrices,
    )
    if config.optimizer == "muon":
        muon = optax.contrib.muon(
            lambda count: config.muon_learning_rate * share(count),
            weight_decay=config.weight_decay,
            muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(-2, -1),
        )
        optimizer = optax.partition({"muon": muon, "adamw": optimizer}, _muon_labels)
    if config.clip_norm is None:
        return optimizer
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)


def _muon_labels(weights: Mapping[str, Any]) -> dict[str, str]:
    """Assigns projection kernels to Muon, and the rest, such as embeddings, to AdamW.

    Under a mesh, Muon's square Gram matrices are replicated.
    """
    return {name: "muon" if name.endswith("kernel") else "adamw" for name in weights}
