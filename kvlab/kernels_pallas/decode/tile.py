"""One online softmax step over a block of KV cache slots, shared by the TPU and GPU kernels.

A cached array with several groups is multiplied by all heads, with the rows of other groups zeroed.
One group's few rows would occupy the matrix unit just as long, and this way an array that all heads
share is read once and the accumulators stay [head, width].

Quantised codes go to the matrix unit as they are, since a cast to bf16 is exact. Their scales and
offsets are applied to the [head, slot] logits and weights, which are far smaller:

    q . (scale * code + offset) = scale * (q . code) + offset * sum(q)
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.decode.quantized import Quantized, dequantized
from kvlab.kernels_pallas.decode.scores import DotScores
from kvlab.kernels_pallas.online_softmax import OnlineSoftmax
from kvlab.kernels_pallas.products import cos_sin, dot, dot_nt, iota, row_sum


class Loader(NamedTuple):
    """A loader for one block of slots of a cached array, one group at a time."""

    groups: int
    width: int  # before a back end pads it
    # From a group to its [width, slot] array, or its unpacked codes with float32 scales.
    load: Callable[[Array | int], Any]

    @classmethod
    def of(cls, ref: Any, load: Callable[[Array | int], Any]) -> "Loader":
        groups, width, _ = ref.shape
        if groups > 1:
            return cls(groups, width, load)
        shared = load(0)
        return cls(1, width, lambda _: shared)


class Heads(NamedTuple):
    """A tile's query heads: `total` real ones, padded to `rows`."""

    rows: int
    total: int
    unroll: bool = False

    def sum_over_groups(
        self, groups: int, term: Callable[[Array | int, Array], Array], start: Array
    ) -> Array:
        """Returns `start` plus the sum over groups of term(group, mask of the group's heads)."""
        size, head = self.total // groups, iota((self.rows, 1), 0)

        def add(group: Array | int, total: Array) -> Array:
            return total + term(group, (head >= group * size) & (head < (group + 1) * size))

        if self.unroll:  # Triton pipelines only the innermost loop's loads
            for group in range(groups):
                start = add(group, start)
            return start
        return add(0, start) if groups == 1 else lax.fori_loop(0, groups, add, start)

    def of_own_group(self, part: Loader, zeros: Array) -> Array:
        """Returns, for each head, its group's row of a part of width 1."""

        def term(group: Array | int, member: Array) -> Array:
            return jnp.where(member, part.load(group).astype(zeros.dtype), 0)

        return self.sum_over_groups(part.groups, term, zeros)


def heads_together(heads: int, cached: Sequence[Any], limit: int) -> list[int]:
    """Returns how many heads a program may take, largest first, without straddling any groups."""
    sizes = [heads // x.shape[1] for x in cached]
    counts = (count for count in range(limit, 0, -1) if heads % count == 0)
    return [n for n in counts if all(n % size == 0 or size % n == 0 for size in sizes)]


def merged(splits: OnlineSoftmax, heads: int, widths: list[int]) -> OnlineSoftmax:
    """Merges the KV splits' partial softmaxes, rescaling each to their common maximum.

    The inputs are [batch, head block, split, padded head, padded width].
    """
    splits = jax.tree.map(lambda x: x[:, :, :, :heads], splits)
    row_max = splits.row_max.max(axis=2)
    rescale = jnp.exp(splits.row_max - row_max[:, :, None])
    sums = [jnp.sum(rescale * x[..., :w], axis=2) for x, w in zip(splits.sums, widths, strict=True)]
    whole = OnlineSoftmax(row_max, jnp.sum(rescale * splits.total, axis=2), tuple(sums))
    return jax.tree.map(lambda x: x.reshape(len(x), -1, x.shape[3]), whole)


def update(
    running: OnlineSoftmax, scores: Any, values: Sequence[Loader], filled: Array, heads: Heads
) -> tuple[OnlineSoftmax, Array]:
    """Updates the online softmax with one block of slots, and also returns the block's logits.

    In `scores`, queries are tiles, cached arrays are `Loader`s, and weights are refs.
    """
    zeros = jnp.zeros((heads.rows, filled.shape[1]), jnp.float32)
    score = _dot_logits if isinstance(scores, DotScores) else _rebuilt_logits
    logits, dtype = score(scores, heads, zeros), scores.queries[0].dtype
    if scores.mask is not None:
        is_visible = heads.of_own_group(scores.mask, zeros.astype(jnp.int32)) != 0
        logits = jnp.where(is_visible, logits, -jnp.inf)
    running, weights = running.with_logits(logits, filled)

    def add_values(part: Loader, start: Array) -> Array:
        def term(group: Array | int, member: Array) -> Array:
            return _weighted_sum(jnp.where(member, weights, 0.0), part.load(group), dtype)

        return heads.sum_over_groups(part.groups, term, start)

    return running._replace(sums=tuple(map(add_values, values, running.sums))), logits


def _product(query: Array, keys: Array | Quantized) -> Array:
    if not isinstance(keys, Quantized):
        return dot(query, keys, query.dtype)
    logits = dot(query, keys.codes, query.dtype) * keys.scale
    if keys.offset is not None:
        logits += row_sum(query.astype(jnp.float32)) * keys.offset
    return logits


def _weighted_sum(weights: Array, values: Array | Quantized, dtype: Any) -> Array:
    if not isinstance(values, Quantized):
        return dot_nt(weights, values, dtype)
    total = dot_nt(weights * values.scale, values.codes, dtype)
    return total if values.offset is None else total + row_sum(weights * values.offset)


def _dot_logits(scores: Any, heads: Heads, zeros: Array) -> Array:
    def term(query: Array, part: Loader, group: Array | int, member: Array) -> Array:
        return jnp.where(member, _product(query, part.load(group)), 0.0)

    logits = zeros
    for query, part in zip(scores.queries, scores.keys, strict=True):
        logits = heads.sum_over_groups(part.groups, functools.partial(term, query, part), logits)
    if scores.key_scale is not None:
        logits *= heads.of_own_group(scores.key_scale, zeros)
    return logits


def _rebuilt_logits(scores: Any, heads: Heads, zeros: Array) -> Array:
    cos, sin = cos_sin(scores.frequencies[0] * scores.positions.load(0).astype(jnp.float32))
    if scores.gain is not None:
        cos, sin = scores.gain[0] * cos, scores.gain[0] * sin
    shared, dtype = dequantized(scores.shared.load(0)), scores.query.dtype

    def term(group: Array | int, member: Array) -> Array:
        k = shared + dot(scores.up[group], dequantized(scores.residual.load(group)), dtype)
        logits = dot(scores.query, k * cos, dtype) + dot(scores.turned_query, k * sin, dtype)
        if scores.gain is not None:
            k = jnp.where(iota(k.shape, 0) < scores.shared.width, k, 0)  # padding has an offset
            mean_square = jnp.sum(k * k, axis=0, keepdims=True) / scores.shared.width
            logits *= lax.rsqrt(mean_square + scores.epsilon)
        return jnp.where(member, logits, 0.0)

    return heads.sum_over_groups(scores.residual.groups, term, zeros)
