"""`decode_attention`: checks its input, picks an implementation, and normalises the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.backend import Backend, Choice, Implementation, Operation
from kvlab.kernels_pallas.decode.scores import DotScores, Scores, Values, unchanged
from kvlab.parallel.sharding import on_shards

if TYPE_CHECKING:
    from jaxtyping import Float, Int

OPERATION = Operation(
    "decode_attention",
    (
        Backend("pallas", "tpu", "decode.tpu"),
        Backend("triton", "gpu", "decode.gpu"),
        Backend("xla", "xla", "decode.xla"),
        Backend("reference", "reference", "decode.reference"),
    ),
)


@jax.named_scope("decode_attention")
def decode_attention(
    scores: Scores,
    values: Sequence[Float[Array, "batch group width slot"]] | None,
    lengths: Int[Array, " batch"],
    *,
    return_mass: bool = False,
    implementation: Implementation | None = None,
) -> tuple[tuple[Float[Array, "batch head width"], ...], Float[Array, "batch head slot"] | None]:
    """Attends from one token per row to the first `lengths` slots of a compressed KV cache.

    Args:
        scores: The queries and the cached parts that they score.
        values: The cached parts to average. None takes the first key part, which is then read
            only once, as MLA needs.
        lengths: Filled slots per row. The others may hold anything. An empty row gives zeros.
        return_mass: Whether to return each slot's float32 attention weight.
        implementation: None picks the best for the device. One that cannot run raises.

    Returns:
        One output per value part, and the attention weights or None. Neither is differentiable.
    """
    values = None if values is None else tuple(values)
    _check_shapes(scores, values, lengths)

    def run(scores: Scores, values: Values, lengths: Array) -> tuple[tuple, Array | None]:
        choice = OPERATION.choose(implementation, scores, values)
        return _run(scores, values, lengths, return_mass, choice)

    heads = "batch heads"
    score_axes = scores.map(lambda _: heads, lambda _: heads, lambda _: "heads")
    value_axes = values and (heads,) * len(values)
    return on_shards(run, (scores, values, lengths), (score_axes, value_axes, "batch"), heads)


@functools.partial(jax.jit, static_argnames=("return_mass", "choice"))
def _run(
    scores: Scores, values: Values, lengths: Array, return_mass: bool, choice: Choice
) -> tuple[tuple[Array, ...], Array | None]:
    capacity, dtype = scores.keys[0].shape[-1], scores.keys[0].dtype
    lengths = jnp.clip(lengths, 0, capacity).astype(jnp.int32)
    mass = None
    if choice.implementation == "reference":
        outputs, mass = choice.function("attend")(scores, values, lengths)
    else:
        running, logits = choice.function("attend")(scores, values, lengths, return_mass)
        total = jnp.where(running.total == 0, 1.0, running.total)
        outputs = tuple(x / total for x in running.sums)
        if logits is not None:
            filled = jnp.arange(capacity) < lengths[:, None, None]
            mass = jnp.where(filled, jnp.exp(logits - running.row_max) / total, 0.0)
    return tuple(x.astype(dtype) for x in outputs), mass if return_mass else None


def _check_shapes(scores: Scores, values: Values, lengths: Array) -> None:
    if not scores.keys or not scores.queries or any(q.ndim != 3 for q in scores.queries):
        raise ValueError("Give at least one key part, and queries shaped [batch, head, width].")
    batch, heads, _ = scores.queries[0].shape
    capacity = scores.keys[0].shape[-1]
    cached = list(values or ())
    scores.map(unchanged, cached.append, unchanged)
    for x in cached:
        if x.ndim != 4 or 0 in x.shape or x.shape[::3] != (batch, capacity) or heads % x.shape[1]:
            raise ValueError(
                f"A cached array must be [{batch}, groups, width, {capacity}], with groups "
                f"dividing the {heads} heads, but one is {x.shape}."
            )
    scored = scores.keys if isinstance(scores, DotScores) else (scores.shared,) * 2
    wanted = [(batch, heads, keys.shape[2]) for keys in scored]
    if (given := [q.shape for q in scores.queries]) != wanted:
        raise ValueError(f"These keys need queries of shapes {wanted}, not {given}.")
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape {(batch,)}, not {lengths.shape}.")
