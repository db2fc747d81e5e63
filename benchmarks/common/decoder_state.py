"""Runs decode steps from a KV cache of random numbers, so that no long prefill is needed."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.timing import time_interleaved
from kvlab.attention import SlotCache
from kvlab.attention.cache.ring import RingCache
from kvlab.configs.sections import SamplingConfig
from kvlab.inference import loop
from kvlab.inference.sampling import Sampler
from kvlab.inference.step import decodes_from_host
from kvlab.kernels_pallas.blocks import slot_multiple
from kvlab.kernels_pallas.padding import round_up
from kvlab.model.cache import Cache, empty_cache
from kvlab.model.cache_spec import CacheSpec
from kvlab.model.decoder import Decoder
from kvlab.model.size import forward_flops
from kvlab.model.split import split
from kvlab.retention import Policy

PROMPT_TOKENS = 32  # DynTS never evicts these


class Decoding:
    """A callable that runs `steps` steps of `generate`'s decode loop, at most `calls` times."""

    def __init__(
        self,
        model: Decoder,
        batch: int,
        context: int,
        steps: int,
        calls: int,
        policy: Policy | None = None,
        cache_dtype: str | None = None,
    ) -> None:
        self.model, self.parts, self.steps = model, split(model), steps
        self.sampler = Sampler.of(SamplingConfig(temperature=0))
        self.cached = min(context, int(policy.budget)) if policy else context
        spec = CacheSpec.of(model, policy, cache_dtype)
        needed = round_up(context + round_up(steps * calls + 1, 32), slot_multiple())
        capacities = np.minimum(spec.budgets(np.array([PROMPT_TOKENS]))[0], needed)
        fill = jax.jit(_filled, static_argnums=1, donate_argnums=0, keep_unused=True)
        self.cache = fill(empty_cache(model, spec, batch, capacities), context)
        logits, rows = jnp.zeros((batch, model.config.vocab_size)), np.arange(batch)
        self.sequences = loop.first_tokens(logits, 0 * rows, 0 * rows, rows, None, self.sampler)
        self.tokens = np.array(self.sequences.token)[:, None]  # all that were fed or chosen
        # This runs no step. The loop may recompile for the state that it returns, and should do
        # so in the warm-up call.
        self._advance(0)

    def _advance(self, steps: int) -> None:
        remaining = np.full(self.cache.batch, steps, np.int32)
        run: Any = functools.partial(loop.decode, self.model)
        if decodes_from_host(self.parts):
            run = functools.partial(loop.decode_from_host, None, self.parts)
        state = self.cache, self.sequences, self.sampler
        self.cache, self.sequences, decoded = run(*state, remaining, steps, False)
        if not (np.isfinite(decoded.log_probabilities).all() and decoded.steps == steps):
            raise RuntimeError("The decode loop stopped early, so its timing is invalid.")
        self.tokens = np.hstack([self.tokens, np.asarray(decoded.tokens)[:, :steps]])

    def __call__(self) -> np.ndarray:
        for done in range(0, self.steps, loop.MAX_STEPS):
            self._advance(min(self.steps - done, loop.MAX_STEPS))
        return self.tokens

    def roofline(self, peaks: dict[str, float]) -> dict[str, float]:
        """Returns two lower bounds on a decode step's seconds, whose maximum is the roofline.

        One is the time to read the weights and the KV cache once. The other is the time for the
        matrix products and attention, without the FLOPs of rebuilding low-rank keys.
        """
        size = sum(x.nbytes for x in jax.tree.leaves(self.model)) + self.cache.nbytes
        flops = self.cache.batch * forward_flops(self.model, 2 * self.cached)
        return {
            "memory_floor": size / peaks["read_bytes_per_s"],
            "arithmetic_floor": flops / peaks["flops_per_s"],
        }


def per_step(runs: dict[str, Decoding], rounds: int) -> dict[str, float]:
    """Returns each run's median seconds per decode step."""
    return {name: x / runs[name].steps for name, x in time_interleaved(runs, rounds, 0).items()}


def _filled(cache: Cache, context: int) -> Cache:
    """Returns the cache as if each head held the last of `context` tokens, with random values."""

    def noise(x: jax.Array) -> jax.Array:
        """Returns a repeating random pattern like `x`, as sampling gigabytes would take minutes."""
        # The pattern's length is prime, so that it does not line up with any axis.
        pattern = np.random.default_rng(x.size).normal(size=8191).astype(np.float32)
        index = jnp.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) * 97 % 8191
        return jnp.asarray(pattern)[(index + jnp.arange(x.shape[-1])) % 8191].astype(x.dtype)

    def fill(x: Any) -> Any:
        if x.dtype == jnp.uint16:  # the bits of bfloat16, in a pool
            return noise(x.view(jnp.bfloat16)).view(x.dtype)
        return noise(x) if jnp.issubdtype(x.dtype, jnp.floating) or x.dtype == jnp.int8 else x

    def with_tokens(x: SlotCache) -> SlotCache:
        lengths = np.minimum(x.head_capacities, context)
        positions = context - lengths[:, None, None] + jnp.arange(x.capacity, dtype=jnp.int32)

        def placed(y: jax.Array) -> jax.Array:
            return x.overwritten(y, jnp.broadcast_to(positions[None], x.by_head(y).shape))

        stats = {name: placed(y) if name == "position" else y for name, y in x.stats.items()}
        x = replace(x, seen=x.seen + context) if isinstance(x, RingCache) else x
        lengths = x.lengths + lengths.squeeze()
        return replace(x, positions=placed(x.positions), lengths=lengths, stats=stats)

    noisy, layers = jax.tree.map(fill, replace(cache, policy_state=None)), list[Any]()
    for clean in cache.layers:
        layer = noisy.layer_after(layers)
        layer = replace(layer, exact=clean.exact) if isinstance(layer, SlotCache) else layer
        layers.append(with_tokens(layer) if isinstance(layer, SlotCache) else layer)
    if state := cache.policy_state:
        prompts, observed = state.prompt_length + PROMPT_TOKENS, jax.tree.map(fill, state.observed)
        cache = replace(
            cache, policy_state=replace(state, prompt_length=prompts, observed=observed)
        )
    return replace(cache.with_layers(layers), next_position=cache.next_position + context)
