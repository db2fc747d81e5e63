"""The base class of the families with multi-head latent attention (MLA)."""

from collections.abc import Iterator
from typing import Any

from kvlab.checkpoints.huggingface.families.base import Family, dense_layers, read_biases
from kvlab.checkpoints.huggingface.links import (
    Link,
    interleave,
    module_links,
    neighbouring_pairs,
    renamed_links,
)
from kvlab.checkpoints.huggingface.names import Table
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings
from kvlab.configs.config import Config

MLA_KEYS = {
    "head_dim": "qk_nope_head_dim",
    "mla.rope_dim": "qk_rope_head_dim",
    "mla.value_dim": "v_head_dim",
    "mla.latent": "kv_lora_rank",
    "mla.query_latent": "q_lora_rank",
    "moe.width": "moe_intermediate_size",
    "moe.scale": "routed_scaling_factor",
}
EXPERT_COUNT_KEYS = {"moe.num_experts": "n_routed_experts", "moe.top_k": "num_experts_per_tok"}

_MLA_TENSORS = {
    "query_down": "q_a_proj",
    "query_latent_norm": "q_a_layernorm",
    "latent_norm": "kv_a_layernorm",
    "output": "o_proj",
}


class LatentFamily(Family):
    """A family with MLA and a DeepSeek-style mixture of experts."""

    def read(self, hub: HubConfig) -> Settings:
        hub.require("num_key_value_heads", hub["num_attention_heads"])
        hub.require("moe_layer_freq", 1)
        kinds = hub.get("mlp_layer_types")
        kinds = kinds or ["dense"] * min(hub["first_k_dense_replace"], hub["num_hidden_layers"])
        return super().read(hub) | {
            "attention": "mla",
            "biases": read_biases(hub),
            "moe.dense_layers": [i for i in range(len(kinds)) if kinds[i] == "dense"],
            "moe.shared_width": hub["moe_intermediate_size"] * (hub["n_shared_experts"] or 0),
            "moe.num_groups": hub.get("n_group") or 1,
            "moe.top_groups": hub.get("topk_group") or 1,
        }

    def write(self, config: Config) -> Settings:
        moe = config.moe
        return super().write(config) | {
            "num_key_value_heads": config.num_heads,
            "v_head_dim": config.mla.value_dim or config.head_dim,
            "attention_bias": "qkv" in config.biases,
            "first_k_dense_replace": len(dense_layers(config)),
            "n_shared_experts": max(moe.shared_width // moe.width, 1),
            "n_group": moe.num_groups,
            "topk_group": moe.top_groups,
        }

    def needs(self, config: Config) -> list[str]:
        moe = config.moe
        wants = {
            "mla.rope_dim above 0": config.mla.rope_dim == 0,
            "two experts in a group": moe.router == "sigmoid" and moe.num_experts == moe.num_groups,
        }
        return [want for want, lacking in wants.items() if lacking]

    def attention_links(
        self, table: Table, variant: str, layer: Any, prefix: str
    ) -> Iterator[Link]:
        config, mla = layer.config, layer.config.mla
        query_order = key_order = None
        if self.rotates_neighbours(table.hub) and mla.rope_dim:
            query_order = neighbouring_pairs(config.head_dim, mla.rope_dim, config.num_heads)
            key_order = neighbouring_pairs(mla.latent, mla.rope_dim)
        query = "q_b_proj" if mla.query_latent else "q_proj"
        yield from module_links(["query"], [query], order=query_order)
        yield from module_links(["down"], ["kv_a_proj_with_mqa"], order=key_order)
        widths = [layer.key_up.out_features, layer.value_up.out_features]
        order = interleave(widths, config.num_heads)
        yield from module_links(["key_up", "value_up"], ["kv_b_proj"], order=order)
        yield from renamed_links(_MLA_TENSORS)
