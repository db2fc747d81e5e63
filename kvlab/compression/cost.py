"""Counts the arithmetic of a decode step, which a conversion may raise as it shrinks the cache."""

from kvlab.attention.lrkv import LRKV, RebuiltKeys, WholeKeys
from kvlab.attention.mla import MLA
from kvlab.attention.softmax import SoftmaxAttention
from kvlab.model.decoder import Decoder
from kvlab.model.policies import softmax_layers
from kvlab.model.size import forward_flops


def decode_flops(model: Decoder, length: int) -> float:
    """Returns the FLOPs of the matrix products that decode one token after `length` others."""
    return forward_flops(model, 1) + sum(
        2 * _products_per_slot(x) * min(x.config.window or length, length) - x.mixing_flops(1)
        for x in softmax_layers(model).values()
    )


def _products_per_slot(layer: SoftmaxAttention) -> int:
    """Returns the multiply-adds that a layer's heads spend on one cached token."""
    config, heads, size = layer.config, layer.config.num_heads, layer.config.head_dim
    if isinstance(layer, MLA):  # every head reads the whole latent, as key and as value
        return heads * (2 * config.mla.latent + config.mla.rope_dim)
    if not isinstance(layer, LRKV):
        return heads * 2 * size
    key_rank, value_rank = config.lrkv_ranks
    products = heads * (2 * size + value_rank)
    if isinstance(layer.key, RebuiltKeys):
        return products + (config.lrkv.num_kv_heads or heads) * key_rank * size
    return products + (0 if isinstance(layer.key, WholeKeys) else heads * key_rank)
