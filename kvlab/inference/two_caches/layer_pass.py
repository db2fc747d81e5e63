"""One layer's part of a pass over the full cache: attend, rate the slots, and store the tokens.

Each function with a `part` is a program of a `FlatModule`, compiled once for all equal layers.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kvlab.attention import Context, SlotCache
from kvlab.attention.cache import pieces
from kvlab.attention.cache.attending import Attended
from kvlab.attention.several_tokens import as_decoded, attend_to_piece, attend_to_tail, output_of
from kvlab.inference.layer_step import Hidden
from kvlab.model.block import Block
from kvlab.model.cache import constrained
from kvlab.model.packing import reorder
from kvlab.model.split import FlatModule
from kvlab.parallel.sharding import entering_layer, follows_mesh

_PROMPT_QUERIES = 24  # that rate the slots: a short question, and the chat template's end
_EARLIER_QUERY = 0.93  # the weight of its attention over the next one's
Stats = dict[str, Array]


class Pass(NamedTuple):
    """What every layer is told about a pass."""

    context: Context
    weights: Float[Array, "batch query"]  # of each rating query's attention
    remembered: Float[Array, " batch"]  # the share of a slot's last rating that still counts


def prompt_pass(context: Context, to_come: Array, is_first: Array) -> Pass:
    """Has a prompt's last tokens rate the slots anew. Later chunks hold `to_come` more tokens."""
    from_end = jnp.arange(min(_PROMPT_QUERIES, context.positions.shape[1]), 0, -1)
    counts = from_end <= jnp.minimum(context.lengths, _PROMPT_QUERIES - to_come)[:, None]
    weights = counts * _EARLIER_QUERY ** (from_end - 1 + to_come[:, None])
    return Pass(context, weights, 1.0 * ((context.lengths == 0) | ~is_first))


def _program(function: Callable[..., Any], **options: Any) -> Any:
    return jax.jit(follows_mesh(function), static_argnums=1, **options)


_updating = functools.partial(_program, donate_argnums=2)


# A layer whose full cache is on the device, or that has none


@_program
def check(
    part: FlatModule, stays_whole: bool, cache: Any, plan: Pass, x: Hidden
) -> tuple[Hidden, Hidden, Stats | None]:
    """Returns the layer's output, its normed input for `store`, and the slots' new ratings."""
    block, x = entering_layer(part.module, x)
    inputs, layer = block.attention_norm(x), block.attention
    if not stays_whole:
        mixed, _ = as_decoded(layer, inputs, plan.context, cache)
        return _after_attention(block, x, mixed, plan), inputs, None
    found, seen = over_block(part, False, cache, 0, None, plan, x)
    slots = pieces.tail_slots(cache, cache.lengths, x.shape[1])
    tail = pieces.gathered(cache, slots)
    x, _, _, recent = over_tail(part, False, tail, found, plan, x)
    total = total_of([seen, *recent])
    stats = rated(cache.stats, seen, total, plan)
    for each in recent:
        own = rated(tail.stats, each, total, plan)
        stats = jax.tree.map(lambda old, new: cache.put(old, new, slots), stats, own)
    return x, inputs, constrained(stats)


@_updating
def store(part: FlatModule, stays_whole: bool, cache: Any, inputs: Hidden, context: Context) -> Any:
    """Adds the tokens that were kept of a check."""
    layer = part.module.attention
    if not stays_whole:
        return constrained(as_decoded(layer, inputs, context, cache)[1])
    entries = layer.compress(inputs, context.positions)
    return constrained(pieces.appended_singly(cache, entries, context))


@_program
def rate_prompt(part: FlatModule, _: None, cache: SlotCache, plan: Pass, x: Hidden) -> Stats:
    """Returns the ratings of a cache that has just stored the prompt `x`."""
    seen = _seen_by_last_queries(part.module, cache, 0, cache.lengths, plan, x)
    return rated(cache.stats, seen, seen.log_sum_exp, plan)


# A layer whose full cache comes from the host, a block at a time


@_program
def over_block(
    part: FlatModule,
    is_prompt: bool,
    block: SlotCache,
    start: Any,
    so_far: Attended | None,
    plan: Pass,
    x: Hidden,
) -> tuple[Attended, Attended]:
    """Adds a block's settled slots to the attention so far. Also returns what rates them."""
    module, context = part.module, plan.context
    end = jnp.where(context.lengths, pieces.settled(block, block.lengths), 0)
    inputs, piece = module.attention_norm(x), pieces.between(block, start, end)
    seen = found = attend_to_piece(
        module.attention, inputs, context.positions, piece, not is_prompt
    )
    if is_prompt:
        seen = _seen_by_last_queries(module, block, start, end, plan, x)
    found = found._replace(mass=None)
    return found if so_far is None else found.joined(so_far), seen._replace(sums=())


@_program
def over_tail(
    part: FlatModule, is_prompt: bool, cut: SlotCache, found: Attended | None, plan: Pass, x: Hidden
) -> tuple[Hidden, Hidden, SlotCache | None, list[Attended]]:
    """Finishes the layer, given the attention over the settled slots, unless there are none.

    Returns its output, its normed input, the tail with a prompt stored, and what rates the tail.
    """
    block, x = entering_layer(part.module, x)
    layer, context, tail = block.attention, plan.context, pieces.as_tail(cut)
    inputs, positions = block.attention_norm(x), context.positions
    if found is None:
        mixed = layer.tapped(inputs, context, tail)[0]
    else:  # like a decode step, a prompt's piece of one token attends to itself as it is stored
        own = attend_to_tail(layer, inputs, context, tail, is_prompt and x.shape[1] > 1)
        mixed = output_of(layer, inputs, found.joined(own))
    out = _after_attention(block, x, mixed, plan)
    if is_prompt:
        tail = tail.append(layer.compress(inputs, positions), context)
        whole, start = pieces.counted_whole(tail, cut), pieces.settled(cut, cut.lengths)
        seen = _seen_by_last_queries(block, whole, start, whole.lengths, plan, x)
        return out, inputs, constrained(whole), [seen]
    recent = [] if tail.exact is None else [attend_to_piece(layer, inputs, positions, tail, True)]
    return out, inputs, None, recent


@_program
def store_in_tail(
    part: FlatModule, _: None, cut: SlotCache, inputs: Hidden, context: Context
) -> SlotCache:
    tail = store.__wrapped__(part, True, pieces.as_tail(cut), inputs, context)
    return constrained(pieces.counted_whole(tail, cut))


# Rating


@jax.jit
def total_of(seen: Sequence[Attended]) -> Array:
    """Returns the rating queries' log-sum-exp over all of these pieces."""
    return functools.reduce(jnp.logaddexp, [x.log_sum_exp for x in seen])


@jax.jit
@follows_mesh
def rated(stats: Stats, seen: Attended, total: Array, plan: Pass) -> Stats:
    """Rates each slot of a piece by the most attention that any query of its group gave it."""
    old = stats["rating"]
    weights = jnp.exp(seen.log_sum_exp - total) * plan.weights[:, None]
    weights = jnp.where(weights > 0, weights, 0)[..., None]  # NaN, if a query saw no slot
    assert seen.mass is not None
    by_group = (seen.mass * weights).reshape(*old.shape[:2], -1, old.shape[3])
    rating = jnp.fmax(
        by_group.max(axis=2, keepdims=True), plan.remembered[:, None, None, None] * old
    )
    return constrained({"rating": rating.astype(old.dtype)})


def _seen_by_last_queries(
    block: Any, piece: SlotCache, start: Any, end: Array, plan: Pass, x: Hidden
) -> Attended:
    """Returns the attention of a prompt's last tokens to a piece that begins at slot `start`."""
    context, count = plan.context, plan.weights.shape[1]
    last = jnp.maximum(context.lengths[:, None] + jnp.arange(-count, 0), 0)
    inputs, positions = block.attention_norm(reorder(x, last)), reorder(context.positions, last)
    piece = pieces.between(piece, start, end)
    _, mass, log_sum_exp = attend_to_piece(block.attention, inputs, positions, piece, True)
    assert mass is not None
    # Every query has seen the whole piece, so take out the tokens that follow it.
    slots = jnp.reshape(start, (-1, 1, 1, 1)) + jnp.arange(piece.capacity)
    mass = mass * (slots <= positions[:, None, :, None])
    share = mass.sum(axis=3)
    return Attended((), mass / jnp.maximum(share, 1e-30)[..., None], log_sum_exp + jnp.log(share))


def _after_attention(block: Block, x: Hidden, mixed: Hidden, plan: Pass) -> Hidden:
    return block.feed_in_pieces(block.after_attention(x, mixed, plan.context.segment_ids))


def only_first(context: Context, counts: Array) -> Context:
    """Turns all but each row's first `counts` tokens into padding."""
    is_kept = jnp.arange(context.positions.shape[1]) < counts[:, None]
    return replace(context, segment_ids=is_kept.astype(jnp.int32))
