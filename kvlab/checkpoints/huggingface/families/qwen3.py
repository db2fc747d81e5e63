"""Qwen3: grouped-query attention with normalised queries and keys (QK-norm)."""

from kvlab.checkpoints.huggingface.families.base import GroupedFamily


class Qwen3(GroupedFamily):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    defaults = {"head_dim": 128}
    fixed = {"qk_norm": True}
