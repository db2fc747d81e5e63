"""The online softmax (Milakov and Gimelshein, 2018) that the softmax attention kernels share.

It visits the logits block by block, and keeps their running maximum. Whenever the maximum grows,
the sums so far are rescaled, so no exponential overflows and no full row of logits is stored.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.products import row_sum

# Finite, so that a row with nothing to attend to gives no NaN.
MASKED = -1e30
# A GPU has an instruction for exp2, and takes about eight for exp.
LOG2_E = math.log2(math.e)


def softmax_with_sinks(logits: Array, sinks: Array | None, where: Array | None = None) -> Array:
    """Returns the softmax over the last axis, less the share that a sink logit takes of it."""
    weights = jax.nn.softmax(logits, where=where)
    if sinks is None:
        return weights
    return weights * jax.nn.sigmoid(
        jax.nn.logsumexp(logits, -1, keepdims=True, where=where) - sinks
    )


class OnlineSoftmax(NamedTuple):
    """The state of each row's softmax, in which a logit has the weight exp(logit - row_max)."""

    row_max: Array
    total: Array  # of the weights
    sums: tuple[Array, ...]  # of the weighted values, for each part of the values

    @classmethod
    def empty(cls, rows: tuple[int, ...], widths: Sequence[int]) -> "OnlineSoftmax":
        return cls(
            jnp.full((*rows, 1), MASKED, jnp.float32),
            jnp.zeros((*rows, 1), jnp.float32),
            tuple(jnp.zeros((*rows, width), jnp.float32) for width in widths),
        )

    def with_logits(
        self, logits: Array, valid: Array | None = None, exp: Callable[[Array], Array] = jnp.exp
    ) -> tuple["OnlineSoftmax", Array]:
        """Adds a block of logits, and also returns their weights, which the sums still lack.

        Without `valid`, the logits that do not count must be -inf. In base 2, `exp` is `exp2`.
        """
        if valid is not None:
            logits = jnp.where(valid, logits, MASKED)
        row_max = jnp.maximum(self.row_max, lax.stop_gradient(logits).max(-1, keepdims=True))
        weights, rescale = exp(logits - row_max), exp(self.row_max - row_max)
        if valid is not None:
            weights = jnp.where(valid, weights, 0.0)
        sums = tuple(rescale * x for x in self.sums)
        return OnlineSoftmax(row_max, rescale * self.total + row_sum(weights), sums), weights

    def with_values(self, *weighted: Array) -> "OnlineSoftmax":
        """Adds each part of a block's values, summed with the weights from `with_logits`."""
        return self._replace(sums=tuple(x + y for x, y in zip(self.sums, weighted, strict=True)))

    @property
    def denominator(self) -> Array:
        """The total, or 1 for a row that attended to nothing, whose output is then 0."""
        return jnp.where(self.total == 0, 1.0, self.total)
