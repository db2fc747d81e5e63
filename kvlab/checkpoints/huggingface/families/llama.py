"""Llama and the families that follow its design: Mistral, Mixtral, Granite and Gemma."""

from collections.abc import Mapping
from typing import Any

from kvlab.checkpoints.huggingface.families.base import GroupedFamily
from kvlab.checkpoints.huggingface.settings import (
    FULL,
    SLIDING,
    HubConfig,
    Settings,
    Windows,
    every_layer,
)
from kvlab.configs.config import Config

NUMBERED_EXPERTS = {
    r"(experts\.\d+)\.gate_proj": r"\1.w1",
    r"(experts\.\d+)\.down_proj": r"\1.w2",
    r"(experts\.\d+)\.up_proj": r"\1.w3",
    r"mlp\.(experts|shared_experts|gate)\.": r"block_sparse_moe.\1.",
}
MIXTRAL_KEYS = GroupedFamily.keys | {
    "moe.num_experts": "num_local_experts",
    "moe.top_k": "num_experts_per_tok",
    "moe.width": "intermediate_size",
}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


class Llama(GroupedFamily):
    """Llama, and the models that share its architecture, such as SmolLM2."""

    model_type, architecture = "llama", "LlamaForCausalLM"
    needs_even_heads = True

    def write(self, config: Config) -> Settings:
        return super().write(config) | {"mlp_bias": "mlp" in config.biases}


class Mistral(GroupedFamily):
    """Mistral: Llama without biases, and with a sliding window in all, none or listed layers."""

    model_type, architecture = "mistral", "MistralForCausalLM"
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8}  # only null means no window
    only = {"attention_bias": (False,), "mlp_bias": (False,)}
    windows = Windows(every_layer, listed=True)

    def write(self, config: Config) -> Settings:
        stored = super().write(config)
        if len(set(stored["layer_types"])) == 1:  # with a list, transformers loads it as Ministral
            del stored["layer_types"]
        return stored | ({} if config.windowed_layers else {"sliding_window": None})


class Mixtral(GroupedFamily):
    """Mixtral: grouped-query attention with a mixture of experts."""

    model_type, architecture = "mixtral", "MixtralForCausalLM"
    keys = MIXTRAL_KEYS
    aliases = {"num_local_experts": "num_experts"}
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
    only = {"attention_bias": (False,)}
    renames = NUMBERED_EXPERTS
    needs_experts = True
    windows = Windows(every_layer)


class GraniteMoE(Mixtral):
    """Granite's mixture of experts: Mixtral with four multipliers and fused expert tensors."""

    model_type, architecture = "granitemoe", "GraniteMoeForCausalLM"
    _multipliers = {
        "attention_scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_divisor": "logits_scaling",
    }
    keys = MIXTRAL_KEYS | _multipliers
    defaults = dict.fromkeys(_multipliers.values(), 1.0)
    only = {}
    windows = Windows()
    fuses_experts = True
    renames = {
        r"mlp\.experts\.gate_up_proj": "block_sparse_moe.input_linear.weight",
        r"mlp\.experts\.down_proj": "block_sparse_moe.output_linear.weight",
        r"mlp\.gate\.": "block_sparse_moe.router.layer.",
    }

    def write(self, config: Config) -> Settings:
        scale = config.attention_scale or config.head_dim**-0.5
        return super().write(config) | {"attention_multiplier": scale}


class Gemma3(GroupedFamily):
    """Gemma 3's text model: five windowed layers to each full one, with a RoPE for each kind."""

    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    defaults = {  # the multimodal models' configs leave these out
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    }
    fixed = {"mlp": "geglu", "qk_norm": True, "post_norms": True}
    only = {
        "hidden_act": _TANH_GELU,
        "hidden_activation": _TANH_GELU,
        "use_bidirectional_attention": (False,),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "mlp_bias": (False,),
    }
    needs_even_heads = True
    gain_offset = 1.0
    norms = {
        "attention_norm": "input_layernorm",
        "attention_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    }
    windows = Windows(lambda hub, i: (i + 1) % hub["sliding_window_pattern"] != 0, listed=True)

    def complete(self, stored: Mapping[str, Any]) -> HubConfig:
        """Also respells transformers 5's `rope_parameters`, by kind of layer, as published."""
        hub = super().complete(stored)
        by_kind = hub.get("rope_parameters") or {}
        for kind in by_kind:
            HubConfig(rope_parameters=kind).require("rope_parameters", FULL, SLIDING)
        local = HubConfig(by_kind.get(SLIDING) or {})
        local.require("rope_type", "default")
        hub["rope_local_base_freq"] = local.get("rope_theta", hub["rope_local_base_freq"])
        full = (by_kind.get(FULL) or {}) | (stored.get("rope_scaling") or {})
        hub.update(rope_scaling=full, rope_parameters=None)
        return hub

    def read(self, hub: HubConfig) -> Settings:
        return super().read(hub) | {
            "embedding_scale": hub["hidden_size"] ** 0.5,
            "attention_scale": hub["query_pre_attn_scalar"] ** -0.5,
            "window_rope_base": hub["rope_local_base_freq"],
        }

    def write(self, config: Config) -> Settings:
        scale = config.attention_scale or config.head_dim**-0.5
        return super().write(config) | {
            "query_pre_attn_scalar": round(scale**-2),
            "rope_local_base_freq": config.window_rope_base or config.rope_base,
        }
