"""Reads a model's attention layers as matrices, sizes its cache, and assembles a converted one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.attention import AttentionConfig, SoftmaxAttention
from kvlab.attention.grouped import GQA
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.errors import KvlabError
from kvlab.io.array_files import Arrays
from kvlab.model.building import abstract_model, for_inference
from kvlab.model.decoder import Decoder, resolve_dtype
from kvlab.model.size import model_size, pinned_mlp_widths, without_windows
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import weight_shardings

SIDES = ("key", "value")


def grouped_layers(model: Decoder) -> dict[int, GQA]:
    """Returns the MHA, GQA and MQA layers by index. Refuses other kinds of softmax attention."""
    layers = {}
    for index, block in enumerate(model.blocks):
        if isinstance(block.attention, GQA):
            layers[index] = block.attention
        elif isinstance(block.attention, SoftmaxAttention):
            raise KvlabError(
                f"Layer {index} has {model.config.layer_variants[index]} attention, and only MHA, "
                "GQA and MQA convert. Compress the model that this one came from, if there is one."
            )
    if not layers:
        raise KvlabError(
            "This model has only linear attention, and so no KV cache to compress. Use it as it is."
        )
    if model.config.sink_logits:
        raise KvlabError(
            "A conversion shifts all of a head's logits alike, which sink logits do not allow. "
            "To shrink this model's cache, generate with --cache-dtype or a --policy instead."
        )
    if len({layer.groups for layer in layers.values()}) > 1:
        raise KvlabError("This model's layers differ in their KV heads. Use one where they agree.")
    return layers


def kv_head_count(model: Decoder) -> int:
    return next(iter(grouped_layers(model).values())).groups


@dataclass(frozen=True)
class LayerWeights:
    """One attention layer's weights as float64 NumPy arrays, split by head.

    The query, key and value projections have their bias as an extra last column.
    """

    config: AttentionConfig
    query: np.ndarray  # [group, head, head_dim, width + 1]
    key: np.ndarray  # [group, head_dim, width + 1]
    value: np.ndarray
    output: np.ndarray  # [group, head, head_dim, width]
    output_bias: np.ndarray
    key_gain: np.ndarray | None  # of QK-norm

    @classmethod
    def read(cls, layer: GQA) -> "LayerWeights":
        config = layer.config
        arrays = {name: fetch(x).astype(np.float64) for name, x in named_arrays(layer).items()}

        def affine(name: str, *heads: int) -> np.ndarray:
            kernel = arrays[f"{name}.kernel"]
            joined = np.vstack([kernel, arrays.get(f"{name}.bias", 0 * kernel[0])])
            return joined.T.reshape(layer.groups, *heads, config.head_dim, config.width + 1)

        return cls(
            config,
            affine("query", -1),
            affine("key"),
            affine("value"),
            arrays["output.kernel"].reshape(layer.groups, -1, config.head_dim, config.width),
            arrays.get("output.bias", np.zeros(config.width)),
            arrays.get("key_norm.gain"),
        )


def linear_arrays(name: str, affine: np.ndarray) -> Arrays:
    """Splits a [..., width + 1] projection into the named kernel and bias arrays."""
    matrix = affine.reshape(-1, affine.shape[-1]).T
    return {f"{name}.kernel": matrix[:-1], f"{name}.bias": matrix[-1]}


def converted_config(model: Decoder, variant: str, settings: Mapping[str, Any]) -> Config:
    """Returns the model's config with its softmax layers changed to `variant`."""
    config, layers = model.config, grouped_layers(model)
    variants = [variant if i in layers else x for i, x in enumerate(config.layer_variants)]
    changes = {
        "attention": variant if len(layers) == len(variants) else variants,
        "window_layers": config.windowed_layers,
        "train.learn_ranks": False,
        # The output bias absorbs the constant that fitting centred inputs leaves in the values.
        "biases": sorted({*config.biases, *([] if config.attention_gate else ["output"])}),
    }
    return io.resolve(config, changes | pinned_mlp_widths(config) | dict(settings))


def assemble(model: Decoder, config: Config, layers: Mapping[int, Arrays]) -> Decoder:
    """Returns a model with `config`, which shares every array that `layers` does not replace."""
    shapes = jax.eval_shape(for_inference, abstract_model(config, model.tokenizer))
    return filled(shapes, model, layers)


def filled(shapes: Decoder, model: Decoder, layers: Mapping[int, Arrays]) -> Decoder:
    """Fills an abstract model with the attention arrays in `layers`, and the rest from `model`."""
    wanted = named_arrays(shapes)
    new = {
        name: np.asarray(x, wanted[name].dtype)
        for index, arrays in layers.items()
        for ending, x in arrays.items()
        if (name := f"blocks.{index}.attention.{ending}") in wanted
    }
    new = jax.device_put(new, weight_shardings(new, mesh_of(model)))
    return with_arrays(shapes, named_arrays(model) | new)


def cached_values(config: Config) -> int:
    """Returns the number of values that a token adds to the KV cache, over all layers."""
    size = model_size(without_windows(config)).cache_bytes_per_token
    return size // jnp.dtype(resolve_dtype(config.dtype)).itemsize


def values_allowed(model: Decoder, ratio: float, least: int, most: int, method: str) -> int:
    """Returns how many values the KV cache may store per token, at `ratio` of its present size.

    `least` and `most` are the smallest and largest counts that the conversion `method` can
    produce. A ratio outside that range is refused. All counts are summed over the layers.
    """
    whole = cached_values(model.config)
    # Both bounds are rounded up, so that the ratios quoted in the message are accepted.
    low, high = (math.ceil(1e4 * values / whole - 1e-9) / 1e4 for values in (least, most))
    if not (isinstance(ratio, Real) and least <= ratio * whole + 1e-6 and ratio <= high):
        raise KvlabError(
            f"As {method}, this model's cache can be from {low:g} to {high:g} of what it is, not "
            f"{ratio!r}. Choose a --cache-ratio in that range, or another --method."
        )
    return min(math.floor(ratio * whole + 1e-6), most)
