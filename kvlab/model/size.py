"""How large a model and its cache are, read from their arrays' shapes."""

from dataclasses import dataclass

import jax

from kvlab.attention import SlotCache
from kvlab.configs.config import Config
from kvlab.model.block import count_params
from kvlab.model.decoder import abstract_model


@dataclass(frozen=True)
class ModelSize:
    params: int
    cache_bytes_per_token: int  # the compressed form, without each slot's 4-byte position
    state_bytes: int  # per sequence, whatever its length


def model_size(config: Config) -> ModelSize:
    """Allocates nothing, so it answers for a model of any size."""
    model = abstract_model(config)
    layers = jax.eval_shape(lambda model: model.init_cache(1, 1), model).layers
    slots = [layer.parts for layer in layers if isinstance(layer, SlotCache)]
    states = [layer for layer in layers if not isinstance(layer, SlotCache)]
    per_token, fixed = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))
        for arrays in (slots, states)
    )
    return ModelSize(count_params(model), per_token, fixed)
