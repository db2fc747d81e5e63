"""Turns a cache into JSON values and named arrays, and back.

A tuple is a JSON list, and any other container is an object with a "type". Only the classes in
`_CLASSES` are ever built. Their names there, and their fields' names, are the stored format: a new
field needs a default, and a renamed one must be translated in `Reader`.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.attention import Format, SlotCache
from kvlab.attention.cache.exact import ExactTokens
from kvlab.attention.cache.headwise import HeadwiseCache, Placement, PooledCache
from kvlab.attention.cache.ring import RingCache
from kvlab.attention.delta import DeltaCache
from kvlab.attention.summary import Summary, SummaryWeights
from kvlab.checkpoints.caches import registered
from kvlab.errors import KvlabError
from kvlab.io.array_files import Arrays
from kvlab.kernels_pallas.decode.quantized import Quantized
from kvlab.kernels_pallas.target import target_platform
from kvlab.model.bare_arrays import BareArrays
from kvlab.model.cache import Cache, record_of, recorded
from kvlab.model.cache_record import CacheRecord, Conversation, ModelIdentity
from kvlab.model.cache_spec import CacheSpec, LayerSpec
from kvlab.parallel.hosts import fetch
from kvlab.retention import Policy
from kvlab.retention.policies.dynts import DynTSMemory
from kvlab.retention.policies.expected_attention import QueryRotation
from kvlab.retention.policies.predictor import Predictor, predictor_from, predictor_parts
from kvlab.retention.policies.scorer import Scorer
from kvlab.retention.state import PolicyState, RatingMemory

_CLASSES: dict[str, Any] = {
    "cache": Cache,
    "spec": CacheSpec,
    "layer_spec": LayerSpec,
    "record": CacheRecord,
    "model": ModelIdentity,
    "conversation": Conversation,
    "slots": SlotCache,
    "ring": RingCache,
    "slots_by_head": HeadwiseCache,
    "pool": PooledCache,
    "placement": Placement,
    "quantised": Quantized,
    "exact_tokens": ExactTokens,
    "delta_state": DeltaCache,
    "bare_arrays": BareArrays,
    "policy_state": PolicyState,
    "scorer": Scorer,
    "summary": Summary,
    "summary_weights": SummaryWeights,
    "dynts_memory": DynTSMemory,
    "query_rotation": QueryRotation,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}
_SHARED = Cache | Policy | Predictor | Format  # stored once, however many values refer to one
# Those that safetensors reads into NumPy. Any other, such as float8, is stored as its bits.
_PLAIN_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float(16|32|64)")


class Writer:
    """Encodes values as JSON, and collects the arrays and the shared objects that they refer to."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self.objects: list[Any] = []
        self.sizes = {"device": 0, "host": 0}  # in bytes
        self._places: dict[Any, tuple[int, Any]] = {}  # holds each value, so that no id is reused

    def encode(self, value: Any, path: str) -> Any:
        """`path` names the value's arrays, as in "cache.layers.0.positions"."""
        if not isinstance(value, _SHARED):
            return self._node(value, path)
        key = value if isinstance(value, Format) else id(value)
        if key not in self._places:
            self.objects.append(self._node(value, path))
            self._places[key] = len(self.objects) - 1, value
        return {"type": "object", "index": self._places[key][0]}

    def _node(self, x: Any, path: str) -> Any:
        def typed(name: str, /, **fields: Any) -> dict[str, Any]:
            return {"type": name} | {n: self.encode(y, f"{path}.{n}") for n, y in fields.items()}

        x = x.item() if isinstance(x, np.generic) else x
        if type(x) is float and not math.isfinite(x):
            return typed("float", text=str(x))
        if x is None or type(x) in (bool, int, float, str):
            return x
        if type(x) in (tuple, list):
            items = [self.encode(y, f"{path}.{n}") for n, y in enumerate(x)]
            return items if type(x) is tuple else {"type": "list", "items": items}
        if type(x) is dict:
            pairs = [[self.encode(n, path), self.encode(y, f"{path}.{n}")] for n, y in x.items()]
            return {"type": "dict", "items": pairs}
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return typed("random_key", bits=jax.random.key_data(x), impl=jax.random.key_impl(x))
        if isinstance(x, jax.Array | np.ndarray):
            return self._array(x, path)
        if isinstance(x, Path):
            return typed("path", text=str(x))
        if isinstance(x, Policy):
            return typed("policy", **registered.describe_policy(x))
        if isinstance(x, Format):
            return typed("format", **registered.describe_format(x))
        if type(x) is Predictor:
            record, arrays = predictor_parts(x)
            return typed("predictor", record=record, arrays=arrays)
        if isinstance(x, RatingMemory):
            return typed("memory", value=_known_or_bare(x.value), per_row=tuple(x.per_row))
        if type(x) not in _NAMES:
            raise KvlabError(
                f"A {type(x).__name__} cannot be saved, and there is one at {path}. Use numbers, "
                "text, lists and dicts."
            )
        return typed(_NAMES[type(x)], **_fields(_storable(x)))

    def _array(self, x: Any, name: str) -> dict[str, Any]:
        while name in self.arrays:  # a user's keys may hold dots
            name += "_"
        place, held = "host" if isinstance(x, np.ndarray) else "device", fetch(x)
        is_plain = _PLAIN_DTYPE.fullmatch(held.dtype.name)
        self.arrays[name] = held if is_plain else held.view(f"uint{8 * held.itemsize}")
        self.sizes[place] += held.nbytes
        return {"type": "array", "name": name, "dtype": held.dtype.name, "place": place}


@dataclasses.dataclass
class Reader:
    """Rebuilds what a `Writer` encoded."""

    objects: list[Any]
    read_array: Callable[[str], np.ndarray]
    folder: Path  # for messages
    _built: dict[int, Any] = dataclasses.field(default_factory=dict)

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        fields = {name: self.decode(x) for name, x in node.items()}
        match fields.pop("type"):
            case "object":
                if (index := fields["index"]) not in self._built:
                    self._built[index] = self.decode(self.objects[index])
                return self._built[index]
            case "float":
                return float(fields["text"])
            case "list":
                return list(fields["items"])
            case "dict":
                return dict(fields["items"])
            case "random_key":
                return jax.random.wrap_key_data(fields["bits"], impl=fields["impl"])
            case "array":
                x = self.read_array(fields["name"]).view(jnp.dtype(fields["dtype"]))
                on_host = fields["place"] == "host"
                return np.require(x, requirements="W") if on_host else jax.device_put(x)
            case "path":
                return Path(fields["text"])
            case "policy":
                return registered.find_policy(self.folder, **fields)
            case "format":
                return registered.find_format(self.folder, **fields)
            case "predictor":
                return predictor_from(fields["record"], fields["arrays"], self.folder)
            case "memory":
                leaves, structure = jax.tree.flatten(fields["value"])
                shared = {i: x for i, x in enumerate(leaves) if i not in fields["per_row"]}
                return RatingMemory({i: leaves[i] for i in fields["per_row"]}, shared, structure)
            case name:
                return _restored(_CLASSES[name](**fields))


def _fields(x: Any) -> Mapping[str, Any]:
    if isinstance(x, tuple):
        return x._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}


def _storable(x: Any) -> Any:
    """Leaves out what has a meaning only in this process, and lists each pool once."""
    if isinstance(x, Cache):
        record, ((layers, *_), _) = replace(record_of(x).fetched(), counters=()), x.tree_flatten()
        return replace(x, layers=tuple(map(_known_or_bare, layers)), record=record)
    if isinstance(x, Conversation):
        start = x.start if x.has_start else None
        return replace(x, messages=tuple(map(dict, x.messages)), start=start)
    if isinstance(x, ModelIdentity):
        checksums = [int(fetch(y)) for y in x.checksums]
        return replace(x, model=None, checksums=checksums, tokenizer=x.vocabulary)
    return x


def _restored(x: Any) -> Any:
    if isinstance(x, Cache):
        assert x.record is not None
        return recorded(x.with_layers(x.layers), x.record)
    if isinstance(x, PooledCache) and x.kernels_read_parts:
        # Only a CPU pools bfloat16 as its bits, and the cache may come from another device.
        other, own = (jnp.bfloat16, jnp.uint16)[:: 1 if target_platform() == "cpu" else -1]
        slots = jax.tree.map(lambda y: y.view(own) if y.dtype == other else y, (x.parts, x.stats))
        return replace(x, parts=slots[0], stats=slots[1])
    return x


def _known_or_bare(tree: Any) -> Any:
    """Keeps only the arrays of a pytree that has a class of the user's own."""

    def is_known(structure: Any) -> bool:
        kind = (structure.node_data() or [dict])[0]
        is_listed = kind in _NAMES or kind in (dict, list, tuple, type(None))
        return kind is Predictor or (is_listed and all(map(is_known, structure.children())))

    leaves, structure = jax.tree.flatten(tree)
    return tree if is_known(structure) else BareArrays(tuple(leaves))
