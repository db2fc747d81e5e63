"""Cross-entropy that never holds all of a batch's logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kvlab.kernels_pallas.tiles import pad_to, round_up
from kvlab.model.decoder import Decoder

_LOGITS_AT_ONCE = 1 << 24
_LEAST_ROWS = 256  # fewer would be bound by reading the vocabulary's matrix


def token_losses(
    model: Decoder, hidden: Float[Array, "batch time width"], targets: Int[Array, "batch time"]
) -> Float[Array, "batch time"]:
    """Each target's negative log-likelihood, in nats."""

    def losses(rows: tuple[Array, Array]) -> Array:
        logits = model.logits(rows[0])
        chosen = jnp.arange(logits.shape[-1]) == rows[1][..., None]
        return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=chosen)

    size = max(_LOGITS_AT_ONCE // model.config.vocab_size // _LEAST_ROWS, 1) * _LEAST_ROWS
    if targets.size <= size:
        return losses((hidden, targets))

    def blocks(x: Array) -> Array:
        x = pad_to(x.reshape(-1, *x.shape[2:]), 0, round_up(targets.size, size))
        return x.reshape(-1, size, *x.shape[1:])

    out = jax.lax.map(jax.checkpoint(losses), (blocks(hidden), blocks(targets)))
    return out.ravel()[: targets.size].reshape(targets.shape)
