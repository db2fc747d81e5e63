"""One optimiser step, with gradient accumulation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kvlab.configs.sections import TrainConfig
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel import sharding
from kvlab.parallel.mesh import current_mesh
from kvlab.train.optimizer import make_optimizer, rate_share

# (model, batch, remat, *fixed) -> (summed objective, summed metrics). The metrics include "loss",
# and "count", the number of tokens that they are summed over.
Loss = Callable[..., tuple[Array, dict[str, Array]]]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
@sharding.follows_mesh
def train_step(
    loss: Loss,
    config: TrainConfig,
    model: Any,
    optimizer: Any,
    batch: Any,
    steps_taken: Array,
    *fixed: Any,
) -> tuple[Any, Any, dict[str, Array]]:
    """Returns the updated model, optimiser state and metrics. It donates the old state."""
    means, gradients = mean_loss_and_gradients(loss, config, model, batch, *fixed)
    weights = named_arrays(model)
    with jax.named_scope("optimizer"):
        updates, optimizer = make_optimizer(config).update(gradients, optimizer, weights)
    metrics = means | {
        "gradient_norm": optax.tree.norm(gradients),
        "learning_rate": config.learning_rate * rate_share(config)(steps_taken),
    }
    model = with_arrays(model, optax.apply_updates(weights, updates))
    return *sharding.constrain_weights((model, optimizer)), metrics


@sharding.follows_mesh
def mean_loss_and_gradients(
    loss: Loss, config: TrainConfig, model: Any, batch: Any, *fixed: Any
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns the mean metrics and gradients of a batch, accumulated over microbatches.

    It sums first and divides once, so that every token has the same weight.
    """

    def summed(microbatch: Any) -> Any:
        gradients, sums = jax.grad(loss, has_aux=True)(model, microbatch, config.remat, *fixed)
        return sharding.constrain_weights(gradients), sums

    def cut(x: Array) -> Array:  # each microbatch takes rows from every device
        return sharding.constrain(x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), ". batch")

    def add(total: Any, microbatch: Any) -> tuple[Any, None]:
        return optax.tree.add(total, summed(microbatch)), None

    count = config.microbatches(sharding.batch_shards(current_mesh()))
    if count == 1:
        gradients, sums = summed(batch)
    else:
        microbatches = jax.tree.map(cut, batch)
        shapes = jax.eval_shape(summed, jax.tree.map(lambda x: x[0], microbatches))
        (gradients, sums), _ = jax.lax.scan(add, optax.tree.zeros_like(shapes), microbatches)
    total = jnp.maximum(sums.pop("count"), 1)
    return jax.tree.map(lambda x: x / total, (sums, named_arrays(gradients)))
