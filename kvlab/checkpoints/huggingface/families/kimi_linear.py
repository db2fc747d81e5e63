"""Kimi Linear: Kimi Delta Attention and multi-head latent attention without RoPE, with experts."""

from collections.abc import Iterator
from typing import Any

from kvlab.checkpoints.huggingface.families.base import delta_sizes
from kvlab.checkpoints.huggingface.families.latent import MLA_KEYS, LatentFamily
from kvlab.checkpoints.huggingface.families.mixtral import NUMBERED_EXPERTS
from kvlab.checkpoints.huggingface.links import (
    CONVOLUTION,
    PER_HEAD,
    Link,
    module_links,
    renamed_links,
)
from kvlab.checkpoints.huggingface.names import Table
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings
from kvlab.configs.config import Config

_KDA_TENSORS = {
    "beta": "b_proj",
    "decay_down": "f_a_proj",
    "decay_up": "f_b_proj",
    "gate_down": "g_a_proj",
    "gate_up": "g_b_proj",
    "output_norm": "o_norm",
    "output": "o_proj",
}


class KimiLinear(LatentFamily):
    model_type, architecture = "kimi_linear", "KimiLinearForCausalLM"
    own_keys = MLA_KEYS | {
        "moe.num_experts": "num_experts",
        "moe.top_k": "num_experts_per_token",
        "moe.renormalize": "moe_renormalize",
    }
    aliases = {
        "num_experts": "num_local_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "moe_renormalize": "norm_topk_prob",
        "n_shared_experts": "num_shared_experts",
        "n_group": "num_expert_group",
        "max_position_embeddings": "model_max_length",
    }
    defaults = {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "q_lora_rank": None}
    fixed = {"moe.router": "sigmoid", "positions": "none"}
    only = {
        "mla_use_nope": (True,),
        "mla_use_output_gate": (False,),
        "moe_router_activation_func": ("sigmoid",),
    }
    renames = NUMBERED_EXPERTS
    can_tie = False

    def read(self, hub: HubConfig) -> Settings:
        linear = HubConfig(hub.get("linear_attn_config") or {})
        linear.require("gate_lower_bound")
        linear.require("use_full_rank_gate", False)
        full = [kind == "full_attention" for kind in hub.get("layer_types") or ()]
        listed = set(() if full else linear["full_attn_layers"])
        full = full or [i + 1 in listed for i in range(hub["num_hidden_layers"])]
        size = linear.get("head_dim") or hub["linear_head_dim"]
        return super().read(hub) | {
            "attention": ["mla" if x else "kda" for x in full],
            "delta.num_key_heads": linear.get("num_heads") or hub["linear_num_heads"],
            "delta.key_dim": size,
            "delta.value_dim": size,
            "delta.conv_width": linear.get("short_conv_kernel_size")
            or hub["linear_conv_kernel_dim"],
        }

    def write(self, config: Config) -> Settings:
        layers, sizes = list(enumerate(config.layer_variants, start=1)), delta_sizes(config)
        stored = super().write(config)
        for key in ("n_shared_experts", "n_group", "max_position_embeddings"):
            stored[self.aliases[key]] = stored.pop(key)
        return stored | {
            "mla_use_nope": True,
            "linear_attn_config": {
                "kda_layers": [n for n, variant in layers if variant == "kda"],
                "full_attn_layers": [n for n, variant in layers if variant != "kda"],
                "num_heads": sizes["delta.num_key_heads"],
                "head_dim": sizes["delta.key_dim"],
                "short_conv_kernel_size": config.delta.conv_width,
            },
        }

    def attention_links(
        self, table: Table, variant: str, layer: Any, prefix: str
    ) -> Iterator[Link]:
        if variant != "kda":
            yield from super().attention_links(table, variant, layer, prefix)
            return
        yield from module_links(["qkv"], ["q_proj", "k_proj", "v_proj"])
        parts = [""] if table.is_stored(f"{prefix}conv1d.weight") else ["q_", "k_", "v_"]
        yield Link(["convolution.taps"], [f"{part}conv1d.weight" for part in parts], CONVOLUTION)
        yield Link(["decay.log_rate"], ["A_log"], PER_HEAD)
        yield Link(["decay.bias"], ["dt_bias"])
        yield from renamed_links(_KDA_TENSORS)
