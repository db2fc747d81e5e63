"""Expert parallelism: sends each token to the devices that hold its experts, all-to-all.

Shapes are static, so a round carries a fixed number of rows from each device to each other. One
round suffices unless routing is very uneven. Further ones run only then, and no token is dropped.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.parallel.mesh import EXPERT_AXIS

_HEADROOM = 1.5  # a round's capacity for one device, as a multiple of an even share
_MIN_ROWS = 8


def exchanged(run: Callable[[Array, Array], Array], x: Array, experts: Array, held: int) -> Array:
    """Returns each token's output from each of its experts, as [token x choice, width].

    Args:
        run: Applies this device's experts to rows, given each row's local expert, or `held` for
            padding.
        x, experts: This device's tokens [token, width], and their choices [token, choice].
        held: The number of experts on each device.
    """
    devices, chosen = lax.axis_size(EXPERT_AXIS), experts.ravel()
    count, top_k = len(chosen), experts.shape[1]
    capacity = min(max(math.ceil(_HEADROOM * count / devices), _MIN_ROWS), count)
    destination = chosen // held  # padding's -1 stays -1
    sent_to = destination[:, None] == jnp.arange(devices)
    queued = jnp.sum(sent_to * jnp.cumsum(sent_to, axis=0), axis=1) - 1  # its place in that queue

    def swap(y: Array) -> Array:
        return lax.all_to_all(y, EXPERT_AXIS, 0, 0, tiled=True)

    def one_round(number: Array | int) -> Array:
        slots = devices * capacity
        slot = destination * capacity + queued % capacity
        slot = jnp.where(queued // capacity == number, slot, slots)
        source = jnp.full(slots, count).at[slot].set(jnp.arange(count), mode="drop")
        rows = x.at[source // top_k].get(mode="fill", fill_value=0)
        local = (chosen % held).at[source].get(mode="fill", fill_value=held)
        return swap(run(swap(rows), swap(local))).at[slot].get(mode="fill", fill_value=0)

    out = one_round(0)
    if capacity == count:
        return out
    # Every device must enter the same collectives, so all agree on the last round.
    last = lax.pmax(queued.max() // capacity, jax.sharding.get_abstract_mesh().manual_axes)

    @jax.checkpoint  # or the backward pass would keep room for every possible round
    def if_needed(number: Array) -> Array:
        return lax.cond(number <= last, one_round, lambda _: jnp.zeros_like(out), number)

    def overflow() -> Array:
        numbers = jnp.arange(1, -(-count // capacity))
        return lax.scan(lambda total, n: (total + if_needed(n), None), out, numbers)[0]

    return lax.cond(last > 0, overflow, lambda: out)
