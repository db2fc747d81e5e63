"""Token sampling: repetition penalty, suppression, temperature, top-k, top-p, then min-p."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from kvlab.configs import io
from kvlab.configs.sampling import SamplingConfig
from kvlab.errors import KvlabError
from kvlab.kernels_pallas.padding import round_up
from kvlab.model.decoder import Decoder

Logits = Float[Array, "batch vocab"]
_FOREVER = np.iinfo(np.int32).max
_IDLE_WHEN_GREEDY = ("typical_p=", "top_h=", "epsilon_cutoff=", "eta_cutoff=")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Sampling settings as arrays, so that another value compiles nothing. Only `top_k` does."""

    temperature: Any
    top_p: Any
    repetition_penalty: Any  # None if there is none
    stop_tokens: Any  # padded with -1
    min_p: Any
    suppressed: Any  # pairs of a token and how many new tokens must precede it, or None
    top_k: int = field(metadata={"static": True})

    @classmethod
    def of(cls, config: SamplingConfig) -> "Sampler":
        stops = np.full(round_up(len(config.stop_tokens) + 1, 16), -1, np.int32)
        stops[: len(config.stop_tokens)] = config.stop_tokens
        penalty = None if config.repetition_penalty == 1 else np.float32(config.repetition_penalty)
        suppressed = [(token, _FOREVER) for token in config.suppress_tokens]
        suppressed += [(token, 1) for token in config.begin_suppress_tokens]
        if config.min_new_tokens:
            suppressed += [(token, config.min_new_tokens) for token in config.stop_tokens]
        return cls(
            np.float32(config.temperature),
            np.float32(config.top_p),
            penalty,
            stops,
            np.float32(config.min_p),
            np.array(suppressed, np.int32) if suppressed else None,
            config.top_k,
        )


def sampler_for(model: Decoder, stop_tokens: tuple[int, ...], **choices: float | None) -> Sampler:
    """Returns the model's own settings, changed by those that are not None."""
    given = io.given(choices)
    if model.config.sampling.temperature == 0 and given.keys() & {"top_k", "top_p"}:
        given.setdefault("temperature", 1.0)
    config = io.resolve(model.config, {"sampling": given}).sampling
    idle = () if config.temperature else _IDLE_WHEN_GREEDY
    if refused := [x[:80] for x in config.unsupported if not x.startswith(idle)]:
        raise KvlabError(
            f"The model's generation config has {', '.join(refused)}, which kvlab cannot apply. To "
            "generate without it, pass --plain-sampling (plain_sampling=True in kvlab.load)."
        )
    return Sampler.of(replace(config, stop_tokens=stop_tokens))


@jax.named_scope("sampling")
def sample(
    logits: Logits,
    keys: Key[Array, " batch"],
    seen: Bool[Array, "batch vocab"] | None,
    sampler: Sampler,
    generated: Int[Array, " batch"] | int = 0,
) -> Int[Array, " batch"]:
    """Samples one token per row, which has `generated` new tokens so far.

    `seen` marks the tokens that the repetition penalty applies to.
    """
    if seen is not None and (penalty := sampler.repetition_penalty) is not None:
        logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    if sampler.suppressed is not None:
        tokens, counts = sampler.suppressed.T
        earliest = jnp.zeros(logits.shape[-1], jnp.int32).at[tokens].max(counts, mode="drop")
        logits = jnp.where(jnp.reshape(generated, (-1, 1)) < earliest, -jnp.inf, logits)

    def within_top_p(logits: Logits) -> Logits:
        return jnp.where(nucleus(jax.nn.softmax(logits), sampler.top_p), logits, -jnp.inf)

    def draw(logits: Logits) -> Array:
        logits, ids = (logits - logits.max(axis=-1, keepdims=True)) / sampler.temperature, None
        if 0 < sampler.top_k < logits.shape[-1]:
            logits, ids = lax.top_k(logits, sampler.top_k)
        logits = lax.cond(sampler.top_p < 1, within_top_p, lambda x: x, logits)
        logits = jnp.where(logits < jnp.log(sampler.min_p), -jnp.inf, logits)  # the largest is 0
        choice = jax.vmap(jax.random.categorical)(keys, logits).astype(jnp.int32)
        return choice if ids is None else jnp.take_along_axis(ids, choice[:, None], axis=1)[:, 0]

    return lax.cond(sampler.temperature > 0, draw, lambda x: x.argmax(-1).astype(jnp.int32), logits)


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
