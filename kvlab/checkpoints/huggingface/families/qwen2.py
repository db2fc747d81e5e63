"""Qwen2 and Qwen2.5: grouped-query attention with biases on the queries, keys and values."""

from collections.abc import Mapping
from typing import Any

from kvlab.checkpoints.huggingface.families.base import GroupedFamily
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings
from kvlab.checkpoints.huggingface.windows import Windows

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Qwen2(GroupedFamily):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    defaults = {"sliding_window": 4096, "max_window_layers": 28}
    windows = Windows(lambda hub, i: i >= hub["max_window_layers"], listed=True, switched=True)

    def read(self, hub: HubConfig) -> Settings:
        return super().read(hub) | {"biases": ["qkv"]}


def splits_as_qwen(tokenizer: Mapping[str, Any]) -> bool:
    """Returns whether a tokenizer.json has the steps that AutoTokenizer forces on a qwen2 model."""
    match tokenizer:
        case {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {
                "pretokenizers": [
                    {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
                ]
            },
            "model": {"type": "BPE", **options},
        }:
            dropped = options.keys() - {"vocab", "merges"}
            return pattern == _WORDS and not any(options[key] for key in dropped)
    return False
