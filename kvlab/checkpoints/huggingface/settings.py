"""Reads and writes the settings that all families share: RoPE, and generation defaults."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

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
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "eos_token_id")
# Generation settings that do not affect sampling. Any other that is not applied gets a warning.
_HARMLESS = {
    *("_from_model_config", "transformers_version", "bos_token_id", "pad_token_id"),
    *("max_length", "max_new_tokens", "use_cache", "cache_implementation", "trust_remote_code"),
}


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
    return {
        "positions": "rope",
        "rope_base": rope["rope_theta"],
        "rope_share": rope["partial_rotary_factor"] or 1,
        "rope_scaling": scaling,
    }


def ignored_rope_keys(hub: HubConfig) -> list[str]:
    """Returns the keys that this kind of scaling does not use, such as vLLM's `attn_factor`."""
    name = "rope_scaling" if hub.get("rope_scaling") else "rope_parameters"
    needed, optional = _ROPE_KEYS[read_rope(hub, partial=True)["rope_scaling"]["kind"]]
    known = {*needed, *optional, *_COMMON_ROPE_KEYS, _ORIGINAL_CONTEXT}
    stated = {key for key, value in (hub.get(name) or {}).items() if value is not None}
    return [f"{name}.{key}" for key in sorted(stated - known)]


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


def read_sampling(hub: Mapping[str, Any], generation: Mapping[str, Any] | None) -> Settings:
    """Returns sampling defaults from generation_config.json or, without one, from config.json."""
    if generation is None:
        generation = {key: hub.get(key) for key in _SAMPLING}
    stated = {key: value for key, value in generation.items() if value is not None}
    if ignored := [key for key in stated if stated[key] and key not in {*_SAMPLING, *_HARMLESS}]:
        message = "kvlab does not apply these generation settings of the model: %s."
        logging.getLogger("kvlab").warning(message, ", ".join(ignored))
    stated |= {"top_k": 0} if stated.get("top_k") == -1 else {}
    stops = stated.get("eos_token_id", hub.get("eos_token_id"))
    stops = stops if isinstance(stops, list) else [stops]
    settings = {
        "stop_tokens": [token for token in stops if token not in (None, -1)],
        "repetition_penalty": stated.get("repetition_penalty", 1),
    }
    if stated.get("do_sample"):
        defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # those of transformers
        settings |= {key: stated.get(key, value) for key, value in defaults.items()}
    return settings


def write_sampling(config: Config, stop_tokens: list[int]) -> Settings:
    """Returns the content of generation_config.json."""
    sampling = config.sampling
    stored = {
        "eos_token_id": stop_tokens or None,
        "repetition_penalty": sampling.repetition_penalty,
    }
    if not sampling.temperature:
        return dict(stored)
    choices = {key: getattr(sampling, key) for key in ("temperature", "top_k", "top_p")}
    return {**stored, "do_sample": True, **choices}
