"""Gives a loaded cache back the pytree classes of a user's variant or policy.

A saved cache holds no code, so of such a pytree it keeps only the arrays. The model knows the rest.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from kvlab.errors import KvlabError
from kvlab.model.cache_record import OTHER_MODEL


class BareArrays(NamedTuple):
    """The leaves of a pytree whose structure is not known yet."""

    leaves: tuple[Any, ...]


def with_own_classes(model: Any, cache: Any) -> Any:
    """Returns the cache with each `BareArrays` rebuilt as the model or the policy makes it."""
    if any(isinstance(x, BareArrays) for x in cache.layers):
        empty = jax.eval_shape(lambda x: cache.spec.empty_layers(x, 1), model)
        if len(empty) != len(cache.layers):
            raise KvlabError(OTHER_MODEL)
        cache = with_classes_of([layer for layer, _ in empty], cache)
    state = cache.policy_state
    if state and (state.memory.structure.node_data() or [None])[0] is BareArrays:
        value = _rebuilt(state.memory.value, cache.policy.begin(model, cache.batch))
        memory = replace(state.memory, structure=jax.tree.structure(value))
        cache = replace(cache, policy_state=replace(state, memory=memory))
    return cache


def with_classes_of(layers: Any, cache: Any) -> Any:
    """Returns the cache with each layer's `BareArrays` rebuilt like that one of these layers."""
    each = zip(cache.layers, layers, strict=True)
    rebuilt = tuple(_rebuilt(x, like) if isinstance(x, BareArrays) else x for x, like in each)
    return replace(cache, layers=rebuilt)


def _rebuilt(bare: BareArrays, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    if len(leaves) != len(bare.leaves):
        raise KvlabError(OTHER_MODEL)
    return jax.tree.unflatten(structure, bare.leaves)
