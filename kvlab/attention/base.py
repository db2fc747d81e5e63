"""The interface of an attention variant, and the registry of variants."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kvlab.configs import variants
from kvlab.configs.attention import AttentionConfig
from kvlab.configs.config import Config
from kvlab.configs.registry import Registry


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """The positions and segment ids of the tokens in one forward pass.

    The decoder normalises its inputs, so that along each row `segment_ids` run 1, 2, 3, ... and
    padding (0) comes last. Segment 1 continues what is in the cache, and afterwards the cache holds
    only the row's last segment. `taps` names the intermediate values to return.
    """

    positions: Int[Array, "batch time"]
    segment_ids: Int[Array, "batch time"]
    cache_is_empty: bool = field(default=False, metadata={"static": True})
    taps: frozenset[str] = field(default=frozenset(), metadata={"static": True})
    mass_weights: Float[Array, "batch time"] | None = None  # of each query, in the "mass" tap
    max_filled: int | None = field(default=None, metadata={"static": True})  # slots in any row
    shared_prefix: Any = None  # a `SlotCache` of one row, which precedes every row of the cache
    summary: Any = None  # the `Summary` of what this layer has evicted, and its `SummaryWeights`

    @property
    def lengths(self) -> Int[Array, " batch"]:
        """The number of non-padding tokens in each row."""
        return jnp.sum(self.segment_ids != 0, axis=1)

    @property
    def last_segment(self) -> Int[Array, " batch"]:
        return jnp.maximum(self.segment_ids.max(axis=1), 1)


class Attention(nnx.Module):
    """The base class of attention layers. Each variant defines the cache that it decodes from."""

    def __init__(self, config: AttentionConfig, rngs: nnx.Rngs) -> None:
        self.config = config

    @abc.abstractmethod
    def init_cache(self, batch: int, capacity: int) -> Any:
        """Returns an empty cache for `capacity` tokens: a `SlotCache`, or a fixed-size pytree."""
        raise NotImplementedError

    @abc.abstractmethod
    def __call__(
        self, x: Float[Array, "batch time width"], context: Context, cache: Any = None
    ) -> tuple[Float[Array, "batch time width"], Any]:
        """Returns the outputs and the updated cache, which is None in training."""
        raise NotImplementedError

    def tapped(self, x: Array, context: Context, cache: Any) -> tuple[Array, Any, dict[str, Array]]:
        """Runs the layer, and also returns the intermediate values that `context.taps` names."""
        return *self(x, context, cache), {}

    def mixing_flops(self, length: int) -> float:
        """Returns the forward FLOPs per token, excluding products with weight matrices."""
        return 0


VARIANTS = Registry[Attention]("variant")
_Variant = TypeVar("_Variant", bound=type[Attention])


def register(name: str, settings: type | None = None) -> Callable[[_Variant], _Variant]:
    """Returns a class decorator that makes a variant available to configs as `attention: NAME`.

    Args:
        settings: A frozen dataclass whose fields have defaults. Each field becomes the config
            setting `NAME.FIELD`, and the layer reads it as `config.settings.FIELD`. A field holds a
            number, a bool, text, None or a tuple of these. `preset` takes them as `NAME={...}`,
            `Config` as `variants={NAME: settings}`, and `Config.settings_of(NAME)` returns them.
            They are saved with a run, which then needs the plugin to load.
        name: What configs and `--attention` call the variant.
    """
    if settings is not None:
        taken = ["preset", "format_version", *(x.name for x in fields(Config))]
        variants.check_definition(name, settings, taken)

    def add(variant: _Variant) -> _Variant:
        variants.declare(name)
        VARIANTS.add(name, variant)
        variants.SECTIONS.pop(section := variants.section_of(name), None)
        if settings is not None:
            variants.SECTIONS[section] = settings
        return variant

    return add
