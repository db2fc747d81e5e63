"""GPT-2: multi-head attention with learned positions and LayerNorm."""

from collections.abc import Iterator
from dataclasses import replace

from kvlab.checkpoints.huggingface.families.base import Family
from kvlab.checkpoints.huggingface.links import AS_IS, Link, module_links, prefixed, renamed_links
from kvlab.checkpoints.huggingface.names import Table
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings
from kvlab.configs.config import Config

_TENSORS = {
    "attention_norm": "ln_1",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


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

    def links(self, table: Table) -> Iterator[Link]:
        yield from table.embedding_links("wte.weight")
        yield Link(["position_table"], ["wpe.weight"], AS_IS)
        yield from renamed_links({"final_norm": "ln_f"})
        qkv = ["attention.query", "attention.key", "attention.value"]
        block = [*renamed_links(_TENSORS), *module_links(qkv, ["attn.c_attn"])]
        for index in range(table.model.config.num_layers):
            for link in prefixed(f"blocks.{index}.", f"h.{index}.", block):
                yield replace(link, layout=AS_IS)  # GPT-2 stores kernels as [in, out], like kvlab
