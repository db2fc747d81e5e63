"""Cross-entropy that never holds all of a batch's logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kvlab.kernels_pallas.tiles import pad_to, round_up
from kvlab.model.decoder import Decoder
from kvlab.sharding import batch_shards, constrain, current_mesh, follows_mesh

_LOGITS_AT_ONCE = 1 << 24
_LEAST_ROWS = 256  # fewer would be bound by reading the vocabulary's matrix


@follows_mesh
def token_losses(
    model: Decoder, hidden: Float[Array, "batch time width"], targets: Int[Array, "batch time"]
) -> Float[Array, "batch time"]:
    """Each target's negative log-likelihood, in nats."""

    def losses(rows: tuple[Array, Array]) -> Array:
        logits = constrain(model.logits(rows[0]), "batch . vocab")
        chosen = jnp.arange(logits.shape[-1]) == rows[1][..., None]
        return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=chosen)

    # Blocks run along time, so that each device keeps its own rows.
    batch, time = targets.shape
    rows = max(_LOGITS_AT_ONCE // model.config.vocab_size // _LEAST_ROWS, 1) * _LEAST_ROWS
    size = max(rows // max(batch // batch_shards(current_mesh()), 1), 1)
    if time <= size:
        return losses((hidden, targets))

    def blocks(x: Array) -> Array:
        x = pad_to(x, 1, round_up(time, size))
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    out = jax.lax.map(jax.checkpoint(losses), (blocks(hidden), blocks(targets)))
    return out.swapaxes(0, 1).reshape(batch, -1)[:, :time]
