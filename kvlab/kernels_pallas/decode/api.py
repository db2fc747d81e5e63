"""`decode_attention`: checks its input, picks an implementation, and normalises the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.backend import Backend, Choice, Implementation, Operation
from kvlab.kernels_pallas.decode.probe import DecodeProbe
from kvlab.kernels_pallas.decode.quantized import Cached, Quantized
from kvlab.kernels_pallas.decode.scores import DotScores, Scores, Values, unchanged
from kvlab.parallel.sharding import on_shards

if TYPE_CHECKING:
    from jaxtyping import Int

OPERATION = Operation(
    "decode_attention",
    (
        Backend("pallas", "tpu", "decode.tpu"),
        Backend("triton", "gpu", "decode.gpu"),
        Backend("mosaic", "gpu", "decode.mosaic"),
        Backend("xla", "xla", "decode.xla"),
        Backend("reference", "reference", "decode.reference"),
    ),
)


Attended = tuple[tuple[Array, ...], Array | None, Array]


@jax.named_scope("decode_attention")
def decode_attention(
    scores: Scores,
    values: Sequence[Cached] | None,
    lengths: Int[Array, " batch"],
    *,
    return_mass: bool = False,
    return_log_sum_exp: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Any, ...]:
    """Attends from one token per row to the first `lengths` slots of a compressed KV cache.

    It computes in the queries' dtype. A cached array may have another, or be `Quantized`.

    Args:
        scores: The queries and the cached parts that they score.
        values: The cached parts to average. None takes the first key part, which is then read
            only once, as MLA needs.
        lengths: Filled slots per row. The others may hold anything. An empty row gives zeros.
        return_mass: Whether to return each slot's float32 attention weight.
        return_log_sum_exp: Whether to return, as a third result, the float32 log-sum-exp of each
            head's logits, by which two attentions can be merged. It is -inf for an empty row.
        implementation: None picks the best for the device. One that cannot run raises.

    Returns:
        One [batch, head, width] output per value part, and the [batch, head, slot] attention
        weights or None. No result is differentiable.
    """
    values = None if values is None else tuple(values)
    _check_shapes(scores, values, lengths)
    scores = _in_one_dtype(scores)

    def run(scores: Scores, values: Values, lengths: Array) -> Attended:
        probe = DecodeProbe.like(scores, values, return_mass)
        choice = OPERATION.choose(implementation, scores, values, probe=probe)
        return _run(scores, values, lengths, return_mass, choice)

    def by_head(x: Any) -> Any:
        return jax.tree.map(lambda _: "batch heads", x)

    axes = (scores.map(by_head, by_head, lambda _: "heads"), by_head(values), "batch")
    attended = on_shards(run, (scores, values, lengths), axes, "batch heads")
    return attended if return_log_sum_exp else attended[:2]


@functools.partial(jax.jit, static_argnames=("return_mass", "choice"))
def _run(
    scores: Scores, values: Values, lengths: Array, return_mass: bool, choice: Choice
) -> Attended:
    capacity, dtype = scores.keys[0].shape[-1], scores.queries[0].dtype
    lengths = jnp.clip(lengths, 0, capacity).astype(jnp.int32)
    mass = None
    if choice.implementation == "reference":
        outputs, mass, log_sum_exp = choice.function("attend")(scores, values, lengths)
    else:
        running, logits = choice.function("attend")(scores, values, lengths, return_mass)
        total = jnp.where(running.total == 0, 1.0, running.total)
        outputs = tuple(x / total for x in running.sums)
        log_sum_exp = (running.row_max + jnp.log(running.total))[..., 0]
        if logits is not None:
            filled = jnp.arange(capacity) < lengths[:, None, None]
            mass = jnp.where(filled, jnp.exp(logits - running.row_max) / total, 0.0)
    return tuple(x.astype(dtype) for x in outputs), mass if return_mass else None, log_sum_exp


def _in_one_dtype(scores: Scores) -> Scores:
    dtypes = [jnp.result_type(x) for x in scores.queries]
    if not all(jnp.issubdtype(x, jnp.floating) for x in dtypes):
        raise ValueError(f"The queries must be floating point, not {[*map(str, dtypes)]}.")

    def cast(x: Array) -> Array:
        is_label = jnp.issubdtype(x.dtype, jnp.integer)
        return x if is_label else x.astype(jnp.result_type(*dtypes))

    return scores.map(cast, unchanged, unchanged)


def _check_shapes(scores: Scores, values: Values, lengths: Array) -> None:
    if not scores.keys or not scores.queries or any(q.ndim != 3 for q in scores.queries):
        raise ValueError("Give at least one key part, and queries shaped [batch, head, width].")
    batch, heads, _ = scores.queries[0].shape
    capacity = scores.keys[0].shape[-1]
    cached = list(values or ())
    scores.map(unchanged, cached.append, unchanged)
    for x in cached:
        shape = x.shape
        if len(shape) != 4 or 0 in shape or shape[::3] != (batch, capacity) or heads % shape[1]:
            raise ValueError(
                f"A cached array must be [{batch}, groups, width, {capacity}], with groups "
                f"dividing the {heads} heads, but one is {shape}."
            )
        if isinstance(x, Quantized):
            _check_quantized(x)
    scored = scores.keys if isinstance(scores, DotScores) else (scores.shared,) * 2
    wanted = [(batch, heads, keys.shape[2]) for keys in scored]
    if (given := [q.shape for q in scores.queries]) != wanted:
        raise ValueError(f"These keys need queries of shapes {wanted}, not {given}.")
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape {(batch,)}, not {lengths.shape}.")


def _check_quantized(x: Quantized) -> None:
    per_slot = (*x.shape[:2], 1, x.shape[3])
    shapes = {y.shape for y in (x.scale, x.offset) if y is not None}
    if x.codes.dtype != jnp.int8 or x.bits not in (4, 8) or shapes != {per_slot}:
        raise ValueError(
            f"A Quantized array has 4 or 8 bits in int8 codes, and scales shaped {per_slot}, not "
            f"{x.bits} bits in {x.codes.dtype} and {shapes}. Make it with Quantized.of."
        )
