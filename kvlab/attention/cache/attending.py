"""Decode attention over a cache as it is stored, and the attention mass that its slots receive."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kvlab.attention.cache import moves
from kvlab.attention.cache.exact import NOWHERE
from kvlab.attention.cache.formats import Format
from kvlab.attention.cache.headwise import HeadwiseCache, PooledCache
from kvlab.attention.cache.slots import SlotCache
from kvlab.errors import KvlabError
from kvlab.kernels_pallas import DotScores, Quantized, decode_attention
from kvlab.kernels_pallas.backend import Implementation
from kvlab.kernels_pallas.decode.quantized import dequantized
from kvlab.kernels_pallas.decode.scores import Scores, Spans, Values, unchanged, value_parts
from kvlab.kernels_pallas.online_softmax import softmax_with_sinks
from kvlab.kernels_pallas.padding import pad_to, round_up
from kvlab.kernels_pallas.products import einsum


class Attended(NamedTuple):
    """One token's attention over some slots."""

    sums: tuple[Float[Array, "batch head width"], ...]  # of each value part, weighted
    mass: Float[Array, "batch head slot"] | None
    log_sum_exp: Float[Array, "batch head"]

    def beside(self, other: Float[Array, "*batch head"]) -> "Attended":
        """Scales it to its share of a softmax beside other logits, given their log-sum-exp."""
        both = jnp.logaddexp(self.log_sum_exp, other)
        share = jnp.exp(self.log_sum_exp - jnp.where(both == -jnp.inf, 0, both))[..., None]
        sums, mass = jax.tree.map(lambda x: share * x, (self.sums, self.mass))
        return Attended(sums, mass, both)

    def joined(self, other: "Attended") -> "Attended":
        """Returns the attention over its slots and the other's, with the mass of its own."""
        mine, theirs = self.beside(other.log_sum_exp), other.beside(self.log_sum_exp)
        return mine._replace(sums=jax.tree.map(jnp.add, mine.sums, theirs.sums))


def attend_to(
    cache: SlotCache,
    scores: Scores,
    values: Sequence[Any] | None,
    return_mass: bool,
    implementation: Implementation | None = None,
) -> Attended:
    """Runs `decode_attention` over the filled slots, for scores and values made of `cache.parts`.

    The queries and the outputs are unrotated, as if the parts were plain arrays.
    """
    values = None if values is None else tuple(values)
    names = {id(x): name for name, x in cache.parts.items() if isinstance(x, Quantized)}

    def format_of(part: Any) -> Format | None:
        return dict(cache.formats)[names[id(part)]] if id(part) in names else None

    _check_roles(scores, format_of)
    scores = _with_rotated_queries(scores, format_of)
    if "bias" in cache.stats:
        scores = _with_bias(scores, cache.stats["bias"])
    options = {"return_mass": return_mass, "implementation": implementation}
    attend = _over_own_slots if isinstance(cache, HeadwiseCache) else _over_slots
    found = attend(cache, replace(scores, mask=_mask(cache, scores)), values, **options)
    if cache.exact is not None:
        found = _with_exact_tokens(cache, names, scores, values, found)
    each = zip(map(format_of, value_parts(scores, values)), found.sums, strict=True)
    return found._replace(sums=tuple(form.unrotate(x) if form else x for form, x in each))


def attend_to_shared(prefix: SlotCache, scores: Scores, values: Sequence[Any] | None) -> Attended:
    """Attends from every row to a cache of one row, which is read once for them all.

    The rows' queries become further heads (Hydragen, Juravsky et al., arXiv 2402.05099). With so
    many queries to a key it is a matrix product, which needs no kernel. A single row uses the usual
    kernel.
    """
    batch, heads, _ = scores.queries[0].shape
    as_heads = scores.map(
        lambda x: x.swapaxes(0, 1).reshape(1, heads * batch, -1), *[unchanged] * 2
    )
    found = attend_to(prefix, as_heads, values, False, "xla" if batch > 1 else None)
    return jax.tree.map(lambda x: x.reshape(heads, batch, *x.shape[2:]).swapaxes(0, 1), found)


def _over_slots(cache: SlotCache, scores: Scores, values: Values, **options: Any) -> Attended:
    def visible(x: Any) -> Any:
        """A hidden slot's weight is 0, which would not cancel a NaN left in its scale or offset."""
        if scores.mask is None or not isinstance(x, Quantized):
            return x
        is_hidden = ~moves.match_groups(x.scale, scores.mask)
        return jax.tree.map(lambda y: y if y is x.codes else jnp.where(is_hidden, 0, y), x)

    scores, values = (
        scores.map(unchanged, visible, unchanged),
        values and tuple(map(visible, values)),
    )
    found = decode_attention(scores, values, cache.lengths, return_log_sum_exp=True, **options)
    return Attended(*found)


def _over_own_slots(cache: Any, scores: Scores, values: Values, **options: Any) -> Attended:
    """Attends from each query head to the slots of its own KV head alone."""
    attend: Any = functools.partial(decode_attention, return_log_sum_exp=True, **options)
    if not isinstance(cache, PooledCache):
        spans = Spans(jnp.zeros(cache.lengths.shape[1], jnp.int32), cache.capacity, 1)
        return Attended(*attend(scores, values, cache.lengths, spans=spans))
    assert isinstance(scores, DotScores)
    ordered = cache.in_shard_order
    queries, mask = jax.tree.map(ordered, (scores.queries, scores.mask))
    spans = Spans(ordered(cache.place.offsets, 0), cache.capacity, cache.block)
    scores = replace(scores, queries=queries, mask=mask)
    found = attend(scores, values, ordered(cache.lengths), spans=spans)
    return Attended(*jax.tree.map(functools.partial(ordered, inverse=True), found))


def _check_roles(scores: Scores, format_of: Callable[[Any], Format | None]) -> None:
    """Refuses a variant whose way of scoring a key would not undo its rotation or centring."""
    is_plain = isinstance(scores, DotScores) and scores.key_scale is None
    if not isinstance(scores, DotScores) and (form := format_of(scores.shared)) and form.rotates:
        raise KvlabError('The shared key of RebuiltScores needs "unrotated_key" from `role_of`.')
    if not is_plain and any(x and x.is_centred for x in map(format_of, scores.keys)):
        raise KvlabError(
            'With 4 bits, a key that is scaled or rebuilt needs "uncentred_key" from `role_of`.'
        )


def _with_rotated_queries(scores: Scores, format_of: Callable[[Any], Format | None]) -> Scores:
    def rotated(x: Array, keys: Any) -> Array:
        form = format_of(keys)
        return form.rotate(x).astype(x.dtype) if form else x

    if isinstance(scores, DotScores):
        return replace(scores, queries=tuple(map(rotated, scores.queries, scores.keys)))
    return replace(scores, up=rotated(scores.up, scores.residual))


def _with_bias(scores: Scores, bias: Float[Array, "batch group 1 slot"]) -> Scores:
    """Adds each slot's bias to its logits, as a key part of width 1 against a query of 1."""
    if not isinstance(scores, DotScores):
        raise KvlabError(
            "RebuiltScores cannot add the bias of a policy that rewrites slots. Where "
            "`cache.bias` is not None, return `super().decode(...)` from the variant's `decode`."
        )
    if (scale := scores.key_scale) is not None:  # which multiplies the sum of all parts
        bias = moves.repeated(bias, max(bias.shape[1], scale.shape[1]), 1)
        bias /= moves.repeated(scale, bias.shape[1], 1)
    ones = jnp.ones_like(scores.queries[0][..., :1])
    return replace(scores, queries=(*scores.queries, ones), keys=(*scores.keys, bias))


def _mask(cache: SlotCache, scores: Scores) -> Array | None:
    """Hides the slots of the tokens that are kept exact, from the kernel."""
    if cache.exact is None:
        return scores.mask
    exact = cache.exact.slots
    visible = jnp.ones((*exact.shape[:3], cache.capacity), bool)
    return moves.put(visible, exact[:, :, 0], jnp.zeros_like(exact, bool))


def _with_exact_tokens(
    cache: SlotCache,
    names: dict[int, str],
    scores: Scores,
    values: Values,
    found: Attended,
) -> Attended:
    """Merges the attention over the quantised slots with that over the exact tokens."""
    sums, mass, log_sum_exp = found
    exact, (batch, heads) = cache.exact, log_sum_exp.shape
    assert exact is not None
    slots = exact.slots[:, :, 0]

    def exact_part(x: Any) -> Array:
        part = dequantized(exact.parts[names[id(x)]]) if id(x) in names else cache.take(x, slots)
        return jnp.where(moves.match_groups(part, exact.slots) == NOWHERE, 0, part)

    def mean_of(part: Any) -> Array | None:
        mean = exact.means.get(names.get(id(part), ""))
        return None if mean is None else moves.repeated(mean[..., 0], heads, 1)

    exact_sums, exact_mass, exact_log_sum_exp = decode_attention(
        replace(scores.map(unchanged, exact_part, unchanged), mask=exact.slots != NOWHERE),
        values and tuple(map(exact_part, values)),
        jnp.full(batch, exact.places),
        return_mass=mass is not None,
        return_log_sum_exp=True,
        implementation="xla",  # too few slots to pay for a kernel's launch
    )
    # The codes lack the keys' mean, which would have raised all of their logits alike.
    for query, keys in zip(scores.queries, scores.keys, strict=True):
        if (mean := mean_of(keys)) is not None:
            log_sum_exp += jnp.sum(query * mean.astype(jnp.float32), axis=2)
    means = map(mean_of, value_parts(scores, values))
    sums = tuple(x if mean is None else x + mean for x, mean in zip(sums, means, strict=True))
    recent = Attended(exact_sums, exact_mass, exact_log_sum_exp)
    found = Attended(sums, mass, log_sum_exp).joined(recent)
    if found.mass is None:
        return found
    exact_mass = recent.beside(log_sum_exp).mass[:, :, None]  # type: ignore[index]
    mass = moves.put(found.mass[:, :, None], moves.repeated(slots, heads, 1), exact_mass)
    return found._replace(mass=mass[:, :, 0])


_BLOCK = 128


def attention_mass(
    queries: Float[Array, "batch time head key"],
    keys: Float[Array, "batch slot group key"],
    visible: Int[Array, "batch time"],
    weights: Float[Array, "batch time"],
    sink_logits: Float[Array, "batch head"] | None = None,
) -> Float[Array, "batch head slot"]:
    """Sums attention probabilities over queries with `weights`, a block of queries at a time.

    The queries are already scaled, and each attends to its first `visible` slots.
    """
    batch, time, heads, width = queries.shape
    slots, groups, size = *keys.shape[1:3], min(_BLOCK, time)
    sinks = None if sink_logits is None else sink_logits.reshape(batch, groups, -1, 1, 1)

    def blocks(x: Array) -> Array:
        return (
            pad_to(x, 1, round_up(time, size)).reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)
        )

    def add(total: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
        q, visible, weights = block

        def summed() -> Array:
            logits = einsum("btghk,bsgk->bghts", q, keys, keys.dtype)
            seen = (jnp.arange(slots) < visible[..., None])[:, None, None]
            mass = softmax_with_sinks(logits, sinks, seen) * weights[:, None, None, :, None]
            return total + mass.sum(axis=3).reshape(total.shape)

        return jax.lax.cond(weights.any(), summed, lambda: total), None

    grouped = queries.reshape(batch, time, groups, -1, width)
    inputs = tuple(map(blocks, (grouped, visible, weights)))
    return jax.lax.scan(add, jnp.zeros((batch, heads, slots)), inputs)[0]
