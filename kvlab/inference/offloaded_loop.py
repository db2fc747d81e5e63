"""The decode loop for a model whose experts are offloaded. It runs on the host."""

import jax
import jax.numpy as jnp

from kvlab.configs.sampling import SamplingConfig
from kvlab.inference.loop import Decoding, advance, unfinished
from kvlab.model.decoder import Decoder
from kvlab.offload.expert_cache import ExpertCache
from kvlab.retention import Policy


def decode_offloaded(
    model: Decoder,
    state: Decoding,
    count: int,
    config: SamplingConfig,
    policy: Policy | None,
    experts: ExpertCache,
) -> Decoding:
    """Decodes like `loop.decode_until`, with offloaded experts. A count of 0 only compiles."""
    if count == 0:
        # A step with no running row leaves the KV cache as it is, but changes these.
        running, seen, memory = jax.tree.map(
            jnp.copy, (state.running, state.seen, state.kept.memory)
        )
        state = advance(model, state._replace(running=running & False), config, policy, experts)
        state = state._replace(running=running, seen=seen, kept=state.kept._replace(memory=memory))
        experts.slots.compile_runs()
    while unfinished(state, count):
        state = advance(model, state, config, policy, experts)
    return state
