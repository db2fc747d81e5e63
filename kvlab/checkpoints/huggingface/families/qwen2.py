"""Qwen2 and Qwen2.5: grouped-query attention with biases on the queries, keys and values."""

from kvlab.checkpoints.huggingface.families.base import GroupedFamily
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings


class Qwen2(GroupedFamily):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"

    def read(self, hub: HubConfig) -> Settings:
        return super().read(hub) | {"biases": ["qkv"]}
