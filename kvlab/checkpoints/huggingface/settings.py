"""Reads and writes the settings of config.json that all families share, such as RoPE."""

import functools
from typing import Any

from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.errors import KvlabError

Settings = dict[str, Any]

# For each kind of RoPE scaling: the keys that it needs, and those that it may have.
_ROPE_KEYS = {
    "none": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("factor",),
        ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor"),
    ),
}
_COMMON_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
# The `mrope` keys divide the channels among an image's three position axes, which text has equal.
_IDLE_ROPE_KEYS = ("finetuned", "max_position_embeddings", "mrope_section", "mrope_interleaved")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


class HubConfig(dict[str, Any]):
    """A config.json that records which keys were read, and names a missing key in its error."""

    @functools.cached_property
    def keys_read(self) -> set[str]:
        return set()

    def __getitem__(self, key: str) -> Any:
        self.keys_read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __missing__(self, key: str) -> Any:
        raise KvlabError(f"{key!r} is missing. Restore the file from the model's source.")

    def require(self, key: str, *supported: Any) -> None:
        """Refuses a value of `key` that is not among `supported`. An absent or null key passes."""
        if self.get(key) is not None and self[key] not in supported:
            wanted = " or ".join(map(repr, supported)) or "null"
            raise KvlabError(
                f"{key} = {self[key]!r:.80} is not supported, and would change the output. "
                f"Use a checkpoint in which it is {wanted}."
            )


def read_rope(hub: HubConfig, partial: bool) -> Settings:
    """Returns the RoPE settings, from `rope_scaling` or from transformers 5's `rope_parameters`."""
    outer = {key: hub.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = HubConfig(outer | (hub.get("rope_scaling") or hub.get("rope_parameters") or {}))
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    rope.require("rope_type", "default", "linear", "llama3", "yarn")
    if not partial:
        rope.require("partial_rotary_factor", 1)
    kind = rope["rope_type"].replace("default", "none")
    if kind != "yarn":
        rope.require("mscale_all_dim", 0)
    needed, optional = _ROPE_KEYS[kind]
    scaling = {"kind": kind} | {key: rope[key] for key in needed}
    scaling |= {key: rope[key] for key in optional if rope.get(key) is not None}
    if kind in ("llama3", "yarn"):
        stated = hub.get(_ORIGINAL_CONTEXT) or rope.get(_ORIGINAL_CONTEXT)
        scaling["original_context"] = stated or hub["max_position_embeddings"]
    if kind == "yarn" and rope.get("attn_factor") is not None:
        # vLLM's key, which transformers ignores, multiplies the factor that YaRN computes.
        rope.require("attention_factor")
        usual = io.from_dict({"rope_scaling": scaling}).rope_scaling.amplitude
        scaling["attention_factor"] = usual * rope["attn_factor"]
    return {
        "positions": "rope",
        "rope_base": rope["rope_theta"],
        "rope_share": rope["partial_rotary_factor"] or 1,
        "rope_scaling": scaling,
    }


def ignored_rope_keys(hub: HubConfig) -> list[str]:
    """Returns the keys of the RoPE's settings that could change it, and that kvlab does not use."""
    name = "rope_scaling" if hub.get("rope_scaling") else "rope_parameters"
    rope, kind = hub.get(name) or {}, read_rope(hub, partial=True)["rope_scaling"]["kind"]
    needed, optional = _ROPE_KEYS[kind]
    known = {*needed, *optional, *_COMMON_ROPE_KEYS, *_IDLE_ROPE_KEYS, _ORIGINAL_CONTEXT}
    known |= {"attn_factor"} if kind == "yarn" else set()
    ignored = [
        f"{name}.{key}"
        for key, value in rope.items()
        if key not in known and value is not None and not (key.endswith("factor") and value == 1)
    ]
    # `rope_scaling` replaces all of `rope_parameters`, even a base that only the latter states.
    in_use = {**hub, **rope}
    replaced = (hub.get("rope_parameters") or {}).items()
    lost = [key for key, x in replaced if in_use.get(key) != x and not key.endswith("type")]
    return ignored + [f"rope_parameters.{key}" for key in lost]


def write_rope(config: Config) -> Settings:
    """Returns the RoPE keys in the `rope_scaling` form, which every transformers version reads."""
    scaling = config.rope_scaling
    values = {key: getattr(scaling, key) for keys in _ROPE_KEYS[scaling.kind] for key in keys}
    stored = {key: value for key, value in values.items() if value or value is False}
    if scaling.kind in ("llama3", "yarn"):
        stored[_ORIGINAL_CONTEXT] = scaling.original_context
    return {
        "rope_theta": config.rope_base,
        "rope_scaling": {"rope_type": scaling.kind, **stored} if stored else None,
    }
