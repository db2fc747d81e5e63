"""The online softmax (Milakov and Gimelshein, 2018) that every attention kernel here shares."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# Finite, so that a row with nothing to attend to gives no NaN.
MASKED = -1e30
# A GPU has an instruction for exp2, and takes about eight for exp.
LOG2_E = math.log2(math.e)


def softmax_block(
    logits: Array, valid: Array | None, peak: Array, exp: Callable[[Array], Array] = jnp.exp
) -> tuple[Array, Array, Array]:
    """Takes one block of logits into a softmax over the last axis.

    Args:
        valid: Which logits count. None if the others are already -inf.
        peak: The running maximum, which starts at `MASKED`.
        exp: `jnp.exp2` for logits in base 2.

    Returns:
        The block's unnormalised weights, the factor that rescales earlier sums, and the new
        running maximum.
    """
    if valid is not None:
        logits = jnp.where(valid, logits, MASKED)
    new_peak = jnp.maximum(peak, jnp.max(lax.stop_gradient(logits), axis=-1, keepdims=True))
    weights = exp(logits - new_peak)
    if valid is not None:
        weights = jnp.where(valid, weights, 0.0)
    return weights, exp(peak - new_peak), new_peak
