"""The short causal convolution in front of the delta rule."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from kvlab.attention.base import Context


class ShortConvolution(nnx.Module):
    """A depthwise causal convolution that does not cross the boundaries of packed documents."""

    def __init__(self, channels: int, width: int, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.normal(width**-0.5)
        self.taps = nnx.Param(init(rngs.params(), (width, channels)))

    def __call__(
        self,
        x: Float[Array, "batch time channel"],
        history: Float[Array, "batch past channel"],
        context: Context,
    ) -> tuple[Float[Array, "batch time channel"], Float[Array, "batch past channel"]]:
        """Returns the float32 outputs and the next history: the last width - 1 inputs."""
        time, past = x.shape[1], history.shape[1]
        x = jnp.concatenate([history, x], axis=1)
        ids = jnp.pad(context.segment_ids, ((0, 0), (past, 0)), constant_values=1)[..., None]
        taps = self.taps[...].astype(x.dtype).astype(jnp.float32)
        out, *others = (
            jnp.where(ids[:, i : i + time] == ids[:, past:], x[:, i : i + time], 0) * taps[i]
            for i in range(past + 1)
        )
        latest = jnp.where(ids == context.last_segment[:, None, None], x, 0)
        window = jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, past))
        return sum(others, out), window(latest, context.lengths)
