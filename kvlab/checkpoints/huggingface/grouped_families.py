"""The families whose softmax layers are MHA or GQA."""

from kvlab.checkpoints.huggingface.family import (
    Family,
    GroupedFamily,
    delta_sizes,
    dense_layers,
    needs_even_heads,
)
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings
from kvlab.configs import io
from kvlab.configs.config import Config

NUMBERED_EXPERTS = {
    r"(experts\.\d+)\.gate_proj": r"\1.w1",
    r"(experts\.\d+)\.down_proj": r"\1.w2",
    r"(experts\.\d+)\.up_proj": r"\1.w3",
    r"mlp\.(experts|shared_experts|gate)\.": r"block_sparse_moe.\1.",
}
_EXPERT_COUNTS = {"moe.num_experts": "num_local_experts", "moe.top_k": "num_experts_per_tok"}


class GPT2(Family):
    model_type, architecture = "gpt2", "GPT2LMHeadModel"
    keys = {
        "vocab_size": "vocab_size",
        "width": "n_embd",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "max_positions": "n_positions",
        "norm_epsilon": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
    }
    aliases = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
    }
    defaults = {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    fixed = {"mlp": "gelu", "norm": "layer", "positions": "learned"}
    only = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    prefix = "transformer."

    def read(self, hub: HubConfig) -> Settings:
        return super().read(hub) | {
            "biases": ["qkv", "output", "mlp"],
            "head_dim": hub["n_embd"] // hub["n_head"],
            "mlp_width": hub.get("n_inner") or 4 * hub["n_embd"],
        }

    def write(self, config: Config) -> Settings:
        sizes = {"n_inner": config.mlp_width, "n_positions": config.position_limit}
        return super().write(config) | sizes


class Llama(GroupedFamily):
    model_type, architecture = "llama", "LlamaForCausalLM"

    def write(self, config: Config) -> Settings:
        return super().write(config) | {"mlp_bias": "mlp" in config.biases}

    def needs(self, config: Config) -> list[str]:
        return needs_even_heads(config)


class Qwen2(GroupedFamily):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"

    def read(self, hub: HubConfig) -> Settings:
        return super().read(hub) | {"biases": ["qkv"]}


class Qwen3(GroupedFamily):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    defaults = {"head_dim": 128}
    fixed = {"qk_norm": True}


class Qwen3MoE(GroupedFamily):
    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"
    own_keys = {
        "moe.num_experts": "num_experts",
        "moe.top_k": "num_experts_per_tok",
        "moe.width": "moe_intermediate_size",
        "moe.renormalize": "norm_topk_prob",
    }
    aliases = {"num_experts": "num_local_experts"}
    defaults = {"norm_topk_prob": False}
    fixed = {"qk_norm": True}

    def read(self, hub: HubConfig) -> Settings:
        listed, period = set(hub.get("mlp_only_layers") or ()), hub.get("decoder_sparse_step", 1)
        dense = [i for i in range(hub["num_hidden_layers"]) if i in listed or (i + 1) % period]
        return super().read(hub) | {"moe.dense_layers": dense}

    def write(self, config: Config) -> Settings:
        return super().write(config) | {"mlp_only_layers": dense_layers(config)}


class Qwen3Next(Qwen3MoE):
    model_type, architecture = "qwen3_next", "Qwen3NextForCausalLM"
    own_keys = Qwen3MoE.own_keys | {
        "moe.shared_width": "shared_expert_intermediate_size",
        "delta.num_key_heads": "linear_num_key_heads",
        "delta.num_value_heads": "linear_num_value_heads",
        "delta.key_dim": "linear_key_head_dim",
        "delta.value_dim": "linear_value_head_dim",
        "delta.conv_width": "linear_conv_kernel_dim",
    }
    defaults = {"norm_topk_prob": True, "head_dim": 256, "partial_rotary_factor": 0.25}
    fixed = {"qk_norm": True, "attention_gate": True, "moe.shared_gate": True}
    gain_offset = 1.0

    def read(self, hub: HubConfig) -> Settings:
        settings, period = super().read(hub), hub.get("full_attention_interval", 4)
        full = [kind == "full_attention" for kind in hub.get("layer_types") or ()]
        full = full or [(i + 1) % period == 0 for i in range(hub["num_hidden_layers"])]
        return settings | {"attention": [settings["attention"] if x else "gdn" for x in full]}

    def write(self, config: Config) -> Settings:
        kinds = ["linear" if variant == "gdn" else "full" for variant in config.layer_variants]
        return super().write(io.resolve(config, delta_sizes(config))) | {
            "layer_types": [f"{kind}_attention" for kind in kinds],
            "partial_rotary_factor": config.rope_share,
        }


class Mixtral(GroupedFamily):
    model_type, architecture = "mixtral", "MixtralForCausalLM"
    own_keys = _EXPERT_COUNTS | {"moe.width": "intermediate_size"}
    aliases = {"num_local_experts": "num_experts"}
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
    only = {"attention_bias": (False,)}
    renames = NUMBERED_EXPERTS

    def needs(self, config: Config) -> list[str]:
        return [] if config.moe.num_experts else ["experts"]


class GraniteMoE(Mixtral):
    model_type, architecture = "granitemoe", "GraniteMoeForCausalLM"
    _multipliers = {
        "attention_scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_divisor": "logits_scaling",
    }
    own_keys = Mixtral.own_keys | _multipliers
    defaults = dict.fromkeys(_multipliers.values(), 1.0)
    only = {}
    renames = {
        r"mlp\.experts\.gate_up_proj": "block_sparse_moe.input_linear.weight",
        r"mlp\.experts\.down_proj": "block_sparse_moe.output_linear.weight",
        r"mlp\.gate\.": "block_sparse_moe.router.layer.",
    }

    def write(self, config: Config) -> Settings:
        scale = config.attention_scale or config.head_dim**-0.5
        return super().write(config) | {"attention_multiplier": scale}
