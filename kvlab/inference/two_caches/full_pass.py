"""Passes over the full cache, on the device or the host: reading a prompt, and checking drafts."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.attention import Context
from kvlab.attention.cache.host import is_on_host
from kvlab.inference import layer_step
from kvlab.inference.layer_step import Hidden, LayerState, StepPlan
from kvlab.inference.step import Step, begin, last_logits
from kvlab.inference.two_caches import layer_pass
from kvlab.inference.two_caches.layer_pass import Pass
from kvlab.inference.two_caches.streaming import Stream
from kvlab.model.cache import Cache, constrained
from kvlab.model.split import FlatModule, SplitModel
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import follows_mesh, paced

_REMEMBERED = 0.5  # of a slot's rating, after a pass in which it had no attention
_LATER_DRAFT = 0.8  # the weight of a draft's attention over the previous one's, as it may be wrong
_EARLIER_TOKEN = 0.8  # the weight of a kept token's attention over the next one's


def read_prompt(
    model: SplitModel,
    cache: Cache,
    tokens: np.ndarray,
    real: np.ndarray,
    chunk: slice,
    max_filled: int,
) -> Step:
    """Does what `step` does for a chunk of the prompts, whose last tokens also rate the slots."""
    to_come, tokens, real = real[:, chunk.stop :].sum(axis=1), tokens[:, chunk], real[:, chunk]
    stream, bound, layers = None, max_filled, list(cache.layers)
    if cache.host_bytes:
        stream = Stream(cache, real.sum(axis=1), mesh_of(model.model), is_empty=max_filled == 0)
        bound = max_filled and max(cache.capacities)
    x, context, position = _begin(model, cache, tokens, real, bound)
    plan = paced(_prompt_pass(context, to_come, np.bool_(chunk.start == 0)))
    for index, (layer, spec) in enumerate(zip(model.layers, cache.spec.layers, strict=True)):
        if stream and spec.stays_whole:
            x, _, layers[index] = stream.through(layer, layers[index], plan, x, True)
            continue
        inputs = layer_step.NO_EVICTION, LayerState(layers[index]), StepPlan(context, tokens), x  # type: ignore[arg-type]
        out, (state, *_), _ = layer.run(layer_step.whole_layer, *inputs)
        if spec.stays_whole:
            state = replace(state, stats=layer.run(layer_pass.rate_prompt, None, state, plan, x))
        x, layers[index] = out, state
    cache = replace(cache.with_layers(layers), next_position=position)
    return last_logits(model.ends, x, context, None), cache


class Check:
    """Reads a few tokens of each row in one pass, and gives the logits of a decode step for each.

    It rates the slots, but stores no token before `keep` says how many.
    """

    def __init__(
        self, model: SplitModel, cache: Cache, tokens: np.ndarray, counts: np.ndarray
    ) -> None:
        """Takes over the cache. Each row of `tokens` has `counts` real ones."""
        self._model, self._stream, self._inputs = model, None, []
        if cache.host_bytes:
            self._stream = Stream(cache, counts, mesh_of(model.model), is_empty=False)
        real, layers = np.arange(tokens.shape[1]) < counts[:, None], list(cache.layers)
        start = replace(cache, next_position=_copied(cache.next_position))
        x, self._context, _ = _begin(model, start, tokens, real, None)
        plan = Pass(self._context, *_query_weights(cache.policy, real))
        for index, (layer, spec) in enumerate(zip(model.layers, cache.spec.layers, strict=True)):
            if self._stream and spec.stays_whole:
                x, inputs, _ = self._stream.through(layer, layers[index], plan, x, False)
            else:
                x, inputs, stats = layer.run(
                    layer_pass.check, spec.stays_whole, layers[index], plan, x
                )
                layers[index] = replace(layers[index], stats=stats) if stats else layers[index]
            self._inputs.append(inputs)
        self.outputs, self._cache = x, cache.with_layers(layers)

    def logits(self) -> Float[Array, "batch time vocab"]:
        return _all_logits(self._model.ends, self.outputs)

    def last_logits(self) -> Float[Array, "batch vocab"]:
        return last_logits(self._model.ends, self.outputs, self._context, None)

    def keep(self, counts: np.ndarray) -> Cache:
        """Returns the cache with each row's first `counts` tokens."""
        cache, layers = self._cache, []
        context, position = paced(_kept(self._context, cache.next_position, counts))
        each = self._model.layers, cache.spec.layers, cache.layers, self._inputs
        for layer, spec, state, inputs in zip(*each, strict=True):
            if self._stream and is_on_host(state):
                layers.append(self._stream.store(layer, state, inputs, context))
            else:
                layers.append(layer.run(layer_pass.store, spec.stays_whole, state, inputs, context))
        return replace(cache.with_layers(layers), next_position=position)


def _begin(
    model: SplitModel, cache: Cache, tokens: np.ndarray, real: np.ndarray, max_filled: int | None
) -> tuple[Hidden, Context, Array]:
    static = cache.spec.small, (), False, max_filled
    inputs = cache.next_position, tokens.astype(np.int32), real.astype(np.int32), None
    x, plan, position, _ = begin(model.ends, static, *inputs)
    return x, plan.context, position


def _query_weights(policy: Any, real: np.ndarray) -> tuple[Any, Any]:
    """Returns how much each token's attention counts, and how much the last ratings do."""
    if policy.checks_drafts:
        weights = _LATER_DRAFT ** np.arange(real.shape[1])
    else:
        weights = _EARLIER_TOKEN ** (real.sum(axis=1, keepdims=True) - real.cumsum(axis=1))
    remembered = np.where(real.any(axis=1), _REMEMBERED, 1)
    return (weights * real).astype(np.float32), remembered.astype(np.float32)


_copied = jax.jit(jnp.copy)
_prompt_pass = jax.jit(follows_mesh(layer_pass.prompt_pass))


@jax.jit
@follows_mesh
def _all_logits(ends: FlatModule, x: Hidden) -> Array:
    return ends.module.logits(ends.module.final_norm(x))


@functools.partial(jax.jit, donate_argnums=1)
@follows_mesh
def _kept(context: Context, position: Array, counts: Array) -> tuple[Context, Array]:
    return constrained((layer_pass.only_first(context, counts), position + counts))
