"""Llama, and the models that share its architecture, such as SmolLM2."""

from kvlab.checkpoints.huggingface.families.base import GroupedFamily, needs_even_heads
from kvlab.checkpoints.huggingface.settings import Settings
from kvlab.configs.config import Config


class Llama(GroupedFamily):
    model_type, architecture = "llama", "LlamaForCausalLM"

    def write(self, config: Config) -> Settings:
        return super().write(config) | {"mlp_bias": "mlp" in config.biases}

    def needs(self, config: Config) -> list[str]:
        return needs_even_heads(config)
