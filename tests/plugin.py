"""Variants from outside the package, written against its public interface alone."""

import jax.numpy as jnp

from kvlab.attention import Attention, SoftmaxAttention, linear, register, rotate


@register("tied")
class TiedKeysAndValues(SoftmaxAttention):
    """Caches one vector per head, which serves as both key and value."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.query = linear(config.width, config.num_heads * config.head_dim, config, rngs)
        self.both = linear(config.width, config.num_heads * config.head_dim, config, rngs)

    def queries(self, x, positions):
        return rotate(self.heads(self.query(x)), positions, self.config.rope)

    def compress(self, x, positions):
        return {"both": self.heads(self.both(x))}

    def expand(self, entries, positions):
        return rotate(entries["both"], positions, self.config.rope), entries["both"]

    def heads(self, x):
        return x.reshape(*x.shape[:2], self.config.num_heads, -1)


@register("no-attention")
class NoAttention(Attention):
    def init_cache(self, batch, capacity):
        return ()

    def __call__(self, x, context, cache=None):
        return jnp.zeros_like(x), cache
