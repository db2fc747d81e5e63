"""Prefill and the single decode step, for a loop of your own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kvlab.attention import SlotCache
from kvlab.errors import KvlabError
from kvlab.model.cache import Cache
from kvlab.model.decoder import Decoder
from kvlab.model.packing import Rows, reorder
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import follows_mesh

Step = tuple[Float[Array, "batch vocab"], Cache]


def prefill(model: Decoder, tokens: Rows, cache: Cache, segment_ids: Rows | None = None) -> Step:
    """Prefills a prompt, or its next chunk, and returns each row's last logits and the cache.

    The cache comes from `model.init_cache(batch, capacity)`. It is donated: use the returned one.
    Segment 0 marks padding, on either side.
    """
    tokens = jnp.asarray(tokens)
    segment_ids = None if segment_ids is None else jnp.asarray(segment_ids)
    model.check_inputs(tokens, segment_ids)
    if cache.next_position.shape != tokens.shape[:1]:
        rows = len(cache.next_position)
        raise KvlabError(
            f"The cache has {rows} rows and the tokens {len(tokens)}. They must agree."
        )
    if _traced(tokens, segment_ids, cache):
        return extend(model, cache, tokens, segment_ids)
    if cache.next_position.is_deleted():
        raise KvlabError("This cache was donated to an earlier step. Use the one it returned.")
    added = tokens.shape[1] if segment_ids is None else np.count_nonzero(segment_ids, axis=1)
    _check_capacity(model, cache, added)
    return compiled_extend(model, cache, tokens, segment_ids, not fetch(cache.next_position).any())


def decode_step(model: Decoder, token: Int[Array, " batch"], cache: Cache) -> Step:
    """Feeds each row one token, and returns the next logits. The cache is donated."""
    token = jnp.asarray(token)
    if token.ndim != 1:
        raise KvlabError(f"decode_step takes one token for each row, not shape {token.shape}.")
    return prefill(model, token[:, None], cache)


@follows_mesh
def extend(
    model: Decoder,
    cache: Cache,
    tokens: Rows,
    segment_ids: Rows | None = None,
    cache_is_empty: bool = False,
) -> Step:
    """Runs `prefill` without its checks. A row that overflows the KV cache gets NaN logits."""
    hidden, updated, _ = model.hidden_states(
        tokens, segment_ids, cache=cache, cache_is_empty=cache_is_empty
    )
    assert updated is not None
    if segment_ids is not None:
        last = jnp.max(jnp.where(segment_ids != 0, jnp.arange(tokens.shape[1]), 0), axis=1)
        hidden = reorder(hidden, last[:, None])
    return model.logits(hidden[:, -1]), updated


compiled_extend = jax.jit(extend, static_argnums=4, donate_argnums=1)


def _traced(*trees: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def _check_capacity(model: Decoder, cache: Cache, added: Any) -> None:
    model.check_length(int(np.max(fetch(cache.next_position) + added)))
    slots = next((layer for layer in cache.layers if isinstance(layer, SlotCache)), None)
    if slots and (needed := np.max(fetch(slots.lengths) + added)) > slots.capacity:
        raise KvlabError(
            f"The cache has room for {slots.capacity} tokens, and this step needs {needed}. "
            "Give init_cache a larger capacity."
        )
