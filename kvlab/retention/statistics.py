"""Tracks what an eviction policy needs to know about one softmax layer's tokens."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kvlab.attention import Context, SlotCache, SoftmaxAttention
from kvlab.errors import KvlabError
from kvlab.kernels_pallas.products import einsum
from kvlab.retention.base import Policy

# "queries": [batch, latest, head, key], "sink_inputs": [batch, sink, width],
# "query_mean": [batch, head, key], "query_covariance": [batch, head, key, key], and a "summary"
Observed = dict[str, Any]


class NewTokens(NamedTuple):
    """The right-padded tokens that a step has just cached."""

    context: Context
    tokens: Int[Array, "batch time"]
    taps: dict[str, Array]  # the layer's, as `taps_for` names them


def with_statistics(
    layer: SoftmaxAttention, cache: SlotCache, policy: Policy
) -> tuple[SlotCache, Observed]:
    """Adds the statistics that the policy needs to an empty cache."""
    batch, groups = len(cache.lengths), layer.independent_groups
    dtypes = {"token": jnp.int32, **dict.fromkeys(policy.needs & {"mass", "rating"}, jnp.float32)}
    if "layer_rating" in policy.needs:
        dtypes["rating"] = jnp.float32
    if cache.is_lean:
        dtypes |= {"rating": jnp.bfloat16} if "rating" in dtypes else {}
        if type(policy).__module__.startswith("kvlab."):  # a user's own might read the ids
            del dtypes["token"]
    if policy.rewrites:
        dtypes["bias"] = jnp.float32
    if groups > 1 or policy.moves_sinks:  # where the cache's own positions do not identify tokens
        dtypes["position"] = jnp.int32
    stats = {name: jnp.zeros((batch, groups, 1, cache.capacity), x) for name, x in dtypes.items()}
    observed = {}
    dtype = jnp.bfloat16 if cache.formats else layer.config.dtype  # as the cache's exact entries
    if "queries" in policy.needs:
        query = layer.shapes_of(type(layer).queries)
        observed["queries"] = jnp.zeros((batch, policy.queries_kept, *query.shape[2:]), dtype)
    if "query_moments" in policy.needs:
        heads, width = layer.shapes_of(type(layer).queries).shape[2:]
        observed["query_mean"] = jnp.zeros((batch, heads, width), jnp.float32)
        observed["query_covariance"] = jnp.zeros((batch, heads, width, width), jnp.float32)
    if policy.moves_sinks:
        shape = (batch, policy.sinks, layer.config.width)
        observed["sink_inputs"] = jnp.zeros(shape, dtype)
    return replace(cache, stats=stats), observed


def taps_for(policy: Policy) -> set[str]:
    """Returns the names of the layers' intermediate values that `record` needs."""
    reads_inputs = policy.moves_sinks or {"layer_rating", "query_moments"} & policy.needs
    return {"mass", "queries"} & policy.needs | ({"inputs"} if reads_inputs else set())


def record(
    layer: SoftmaxAttention,
    cache: SlotCache,
    observed: Observed,
    policy: Policy,
    memory: Any,
    new_tokens: NewTokens,
) -> tuple[SlotCache, Observed]:
    """Updates the statistics after the layer has cached new tokens."""
    context, tokens, taps = new_tokens
    new = {"position": context.positions, "token": tokens, "rating": 0 * tokens, "mass": 0 * tokens}
    if "layer_rating" in policy.needs:
        new["rating"] = _layer_rating(layer, policy, memory, taps["inputs"], context.positions)
    cache, observed = cache.with_latest_stats(new, context.lengths), dict(observed)
    if (mass := cache.stats.get("mass")) is not None:
        total = cache.by_head(mass)
        total += taps["mass"].reshape(*total.shape[:2], -1, total.shape[3]).sum(2, keepdims=True)
        mass = cache.overwritten(mass, total)
        cache = replace(cache, stats=cache.stats | {"mass": mass})
    if (queries := observed.get("queries")) is not None:
        count = queries.shape[1]
        both = jnp.concatenate([queries, taps["queries"].astype(queries.dtype)], axis=1)
        latest = jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, count))
        observed["queries"] = latest(both, context.lengths)
    if (sinks := observed.get("sink_inputs")) is not None:
        places = jnp.where(context.segment_ids != 0, context.positions, sinks.shape[1])
        rows = jnp.arange(len(sinks))[:, None]
        inputs = taps["inputs"].astype(sinks.dtype)
        observed["sink_inputs"] = sinks.at[rows, places].set(inputs, mode="drop")
    if "query_moments" in policy.needs:
        observed |= _updated_moments(observed, layer, context, taps["inputs"], policy.sinks)
    return cache, observed


def _layer_rating(
    layer: SoftmaxAttention, policy: Policy, memory: Any, inputs: Array, positions: Array
) -> Float[Array, "batch time group"]:
    rating = policy.rate_layer(memory, layer, inputs, positions)
    if jnp.shape(rating) != (shape := (*inputs.shape[:2], layer.independent_groups)):
        raise KvlabError(
            f"{type(policy).__name__}.rate_layer must return an array of [batch, time, group], "
            f"here {shape}, not {jnp.shape(rating)}. `layer.independent_groups` counts the groups."
        )
    return rating


def _updated_moments(
    moments: Observed,
    layer: SoftmaxAttention,
    context: Context,
    inputs: Float[Array, "batch time width"],
    sinks: int,
) -> Observed:
    """Adds new tokens' scaled, unrotated queries to their running mean and covariance.

    The sinks' are outliers, and left out. Deviations are taken from the new mean, since raw sums
    of squares would cancel in float32.
    """
    queries = layer.scale * layer.queries(inputs, 0 * context.positions).astype(jnp.float32)
    counted = ((context.segment_ids != 0) & (context.positions >= sinks))[..., None, None]
    added = counted.sum(axis=1)
    total = jnp.maximum(jnp.maximum(context.positions[:, :1, None] - sinks, 0) + added, 1)
    shift = jnp.where(counted, queries - moments["query_mean"][:, None], 0).sum(axis=1) / total
    mean = moments["query_mean"] + shift
    deviations = jnp.where(counted, queries - mean[:, None], 0)
    old = moments["query_covariance"] + shift[..., None] * shift[..., None, :]
    new = einsum("bthi,bthj->bhij", deviations, deviations, jnp.float32)
    covariance = (1 - added / total)[..., None] * old + new / total[..., None]
    return {"query_mean": mean, "query_covariance": covariance}
