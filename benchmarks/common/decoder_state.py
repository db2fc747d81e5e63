"""Runs decode steps from a KV cache of random numbers, so that no long prefill is needed."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.timing import time_interleaved
from kvlab.attention import SlotCache
from kvlab.configs.sampling import SamplingConfig
from kvlab.inference import budgeted, loop
from kvlab.model.decoder import Decoder
from kvlab.model.size import forward_flops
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
    ) -> None:
        self.model, self.policy, self.steps, self.count = model, policy, steps, 1
        max_new_tokens = -(-(steps * calls + 1) // 32) * 32
        self.cached = min(context, policy.budget) if policy else context
        memory, prompts = policy and policy.begin(model, batch), np.full(batch, PROMPT_TOKENS)
        capacity = self.cached if policy else context + max_new_tokens

        def start(model: Decoder, memory: Any) -> budgeted.BudgetedCache:
            kept = budgeted.begin(model, memory, prompts, policy, capacity)
            return _filled(kept, self.cached, context)

        self.state = loop.Decoding(
            jax.jit(start)(model, memory),
            tokens=jnp.ones((batch, max_new_tokens), jnp.int32),
            counts=jnp.ones(batch, jnp.int32),
            running=jnp.ones(batch, bool),
            finite=jnp.array(True),
            keys=jax.random.split(jax.random.key(0), batch),
            seen=None,
        )
        # This runs no step. The loop may recompile for the state that it returns, and should do
        # so in the warm-up call.
        self._advance()

    def _advance(self) -> None:
        greedy = SamplingConfig(temperature=0)
        self.state = loop.decode_until(self.model, self.state, self.count, greedy, self.policy)

    def __call__(self) -> jax.Array:
        self.count += self.steps
        self._advance()
        if not self.state.finite or self.count > self.state.tokens.shape[1]:
            raise RuntimeError("The decode loop stopped early, so its timing is invalid.")
        return self.state.counts

    def roofline(self, peaks: dict[str, float]) -> dict[str, float]:
        """Returns two lower bounds on a decode step's seconds, whose maximum is the roofline.

        One is the time to read the weights and the KV cache once. The other is the time for the
        matrix products and attention, without the FLOPs of rebuilding low-rank keys.
        """
        size = sum(x.nbytes for x in jax.tree.leaves(self.model)) + self.state.kept.cache.nbytes
        flops = len(self.state.counts) * forward_flops(self.model, 2 * self.cached)
        return {
            "memory_floor": size / peaks["read_bytes_per_s"],
            "arithmetic_floor": flops / peaks["flops_per_s"],
        }


def per_step(runs: dict[str, Decoding], rounds: int) -> dict[str, float]:
    """Returns each run's median seconds per decode step."""
    return {name: x / runs[name].steps for name, x in time_interleaved(runs, rounds, 0).items()}


def _filled(kept: budgeted.BudgetedCache, cached: int, context: int) -> budgeted.BudgetedCache:
    """Returns the cache as if it held the last `cached` of `context` tokens, with random values."""

    def noise(x: jax.Array) -> jax.Array:
        """Returns a repeating random pattern like `x`, as sampling gigabytes would take minutes."""
        # The pattern's length is prime, so that it does not line up with any axis.
        pattern = np.random.default_rng(x.size).normal(size=8191).astype(np.float32)
        index = jnp.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) * 97 % 8191
        return jnp.asarray(pattern)[(index + jnp.arange(x.shape[-1])) % 8191].astype(x.dtype)

    def fill(x: Any) -> Any:
        if not isinstance(x, SlotCache):
            return noise(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        positions = context - cached + jnp.arange(x.capacity, dtype=jnp.int32)
        parts = {
            name: jnp.broadcast_to(positions, y.shape) if name == "position" else fill(y)
            for name, y in x.parts.items()
        }
        return SlotCache(parts, x.positions + positions, x.lengths + cached)

    layers, stats = jax.tree.map(
        fill, (kept.cache.layers, kept.stats), is_leaf=lambda x: isinstance(x, SlotCache)
    )
    cache = replace(kept.cache, layers=layers, next_position=kept.cache.next_position + context)
    return kept._replace(cache=cache, stats=stats)
