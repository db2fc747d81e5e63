"""Decoding from a cache that is filled with random numbers, and not prefilled."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common.timing import in_turns
from kvlab.attention import SlotCache
from kvlab.configs.sampling import SamplingConfig
from kvlab.inference import budgeted, loop
from kvlab.model.decoder import Decoder
from kvlab.model.size import forward_flops
from kvlab.retention import Policy

_PROMPT = 32  # tokens, which DynTS keeps


class Decoding:
    """Each call runs `steps` steps of `generate`'s own loop, and at most `calls` are made."""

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
        room = -(-(steps * calls + 1) // 32) * 32
        self.held = min(context, policy.budget) if policy else context
        memory, prompts = policy and policy.begin(model, batch), np.full(batch, _PROMPT)
        capacity = self.held if policy else context + room

        def start(model: Decoder, memory: Any) -> budgeted.BudgetedCache:
            kept = budgeted.begin(model, memory, prompts, policy, capacity)
            return _filled(kept, self.held, context)

        self.state = loop.Decoding(
            jax.jit(start)(model, memory),
            tokens=jnp.ones((batch, room), jnp.int32),
            counts=jnp.ones(batch, jnp.int32),
            running=jnp.ones(batch, bool),
            finite=jnp.array(True),
            keys=jax.random.split(jax.random.key(0), batch),
            seen=None,
        )
        self._advance()  # by no step. The state that it returns may compile anew, at the first call

    def _advance(self) -> None:
        greedy = SamplingConfig(temperature=0)
        self.state = loop.decode_until(self.model, self.state, self.count, greedy, self.policy)

    def __call__(self) -> jax.Array:
        self.count += self.steps
        self._advance()
        if not self.state.finite or self.count > self.state.tokens.shape[1]:
            raise RuntimeError("The loop stopped early, so its time means nothing.")
        return self.state.counts

    def floors(self, limits: dict[str, float]) -> dict[str, float]:
        """Seconds to read the weights and the cache once, and to do a plain layer's arithmetic."""
        size = sum(x.nbytes for x in jax.tree.leaves(self.model)) + self.state.kept.cache.nbytes
        flops = len(self.state.counts) * forward_flops(self.model, 2 * self.held)
        return {
            "memory_floor": size / limits["read_bytes_per_s"],
            "arithmetic_floor": flops / limits["flops_per_s"],
        }


def per_step(runs: dict[str, Decoding], rounds: int) -> dict[str, float]:
    return {name: x / runs[name].steps for name, x in in_turns(runs, rounds, 0).items()}


def _filled(kept: budgeted.BudgetedCache, held: int, context: int) -> budgeted.BudgetedCache:
    def noise(x: jax.Array) -> jax.Array:
        """A stretch of a prime length, repeated, since drawing gigabytes would take minutes."""
        stretch = np.random.default_rng(x.size).normal(size=8191).astype(np.float32)
        index = jnp.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) * 97 % 8191
        return jnp.asarray(stretch)[(index + jnp.arange(x.shape[-1])) % 8191].astype(x.dtype)

    def fill(x: Any) -> Any:
        if not isinstance(x, SlotCache):
            return noise(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        positions = context - held + jnp.arange(x.capacity, dtype=jnp.int32)
        parts = {
            name: jnp.broadcast_to(positions, y.shape) if name == "position" else fill(y)
            for name, y in x.parts.items()
        }
        return SlotCache(parts, x.positions + positions, x.lengths + held)

    layers, stats = jax.tree.map(
        fill, (kept.cache.layers, kept.stats), is_leaf=lambda x: isinstance(x, SlotCache)
    )
    cache = replace(kept.cache, layers=layers, next_position=kept.cache.next_position + context)
    return kept._replace(cache=cache, stats=stats)
