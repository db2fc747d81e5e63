"""Token sampling: repetition penalty, temperature, top-k and top-p, applied in that order."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from kvlab.configs.sampling import SamplingConfig

Logits = Float[Array, "batch vocab"]


@jax.named_scope("sampling")
def sample(
    logits: Logits,
    keys: Key[Array, " batch"],
    seen: Bool[Array, "batch vocab"] | None,
    config: SamplingConfig,
) -> Int[Array, " batch"]:
    """Samples one token per row. `seen` marks the tokens that the repetition penalty applies to."""
    if seen is not None:
        penalty = config.repetition_penalty
        logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    if config.temperature == 0:
        return jnp.argmax(logits, axis=-1)
    logits = (logits - logits.max(axis=-1, keepdims=True)) / config.temperature
    ids = None
    if 0 < config.top_k < logits.shape[-1]:
        logits, ids = lax.top_k(logits, config.top_k)
    if config.top_p < 1:
        logits = jnp.where(nucleus(jax.nn.softmax(logits), config.top_p), logits, -jnp.inf)
    choice = jax.vmap(jax.random.categorical)(keys, logits)
    return choice if ids is None else jnp.take_along_axis(ids, choice[:, None], axis=1)[:, 0]


def nucleus(probabilities: Logits, top_p: float) -> Bool[Array, "batch vocab"]:
    """Returns the top-p mask: the smallest set of tokens with mass `top_p`, plus any ties.

    Finds the threshold bit by bit, which is exact and much cheaper than sorting a vocabulary.
    """
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)  # ordered as the floats are

    def try_bit(index: Array, threshold: Array) -> Array:
        raised = threshold | (1 << (29 - index))
        mass = jnp.sum(probabilities, axis=-1, where=bits >= raised, keepdims=True)
        return jnp.where(mass >= top_p, raised, threshold)

    return bits >= lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[:, :1]))
