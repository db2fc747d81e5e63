"""OpenAI's families: GPT-2 and gpt-oss."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvlab.checkpoints.huggingface.families.base import (
    Contents,
    Family,
    GroupedFamily,
    embedding_links,
)
from kvlab.checkpoints.huggingface.families.llama import MIXTRAL_KEYS
from kvlab.checkpoints.huggingface.links import (
    AS_IS,
    Link,
    interleave,
    module_links,
    prefixed,
    renamed_links,
)
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings, Windows
from kvlab.configs.config import Config
from kvlab.model.decoder import Decoder

_GPT2_TENSORS = {
    "attention_norm": "ln_1",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GPT2(Family):
    """GPT-2: multi-head attention with learned positions and LayerNorm."""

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

    def possible_links(self, contents: Contents, model: Decoder) -> Iterator[Link]:
        yield from embedding_links(contents, "wte.weight")
        yield Link(["position_table"], ["wpe.weight"], AS_IS)
        yield from renamed_links({"final_norm": "ln_f"})
        qkv = ["attention.query", "attention.key", "attention.value"]
        block = [*renamed_links(_GPT2_TENSORS), *module_links(qkv, ["attn.c_attn"])]
        for index in range(contents.config.num_layers):
            for link in prefixed(f"blocks.{index}.", f"h.{index}.", block):
                yield replace(link, layout=AS_IS)  # GPT-2 stores kernels as [in, out], like kvlab


class GptOss(GroupedFamily):
    """gpt-oss: windows in every other layer, sink logits, and experts with biases and clamping."""

    model_type, architecture = "gpt_oss", "GptOssForCausalLM"
    keys = MIXTRAL_KEYS | {"moe.limit": "swiglu_limit", "moe.alpha": "swiglu_alpha"}
    aliases = {"num_local_experts": "num_experts", "num_experts_per_tok": "experts_per_token"}
    defaults = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    }
    fixed = {"sink_logits": True, "moe.biases": True, "moe.activation": "clamped"}
    renames = {r"mlp\.gate\.": "mlp.router."}
    needs_experts = True
    windows = Windows(lambda hub, i: i % 2 == 0, listed=True)

    def complete(self, stored: Mapping[str, Any]) -> HubConfig:
        is_stated = stored.get("rope_scaling") or stored.get("rope_parameters")
        return super().complete(stored if is_stated else {**stored, "rope_scaling": _OSS_ROPE})

    def write(self, config: Config) -> Settings:
        stored = super().write(config)
        return stored | {"rope_scaling": stored["rope_scaling"] or {"rope_type": "default"}}

    def expert_links(self, contents: Contents) -> Iterator[Link]:
        """The matrices are [expert, input, output], with gate and up in alternate columns."""
        width = contents.config.moe.width
        order = interleave([width, width], width)
        kernels = ["experts.gate_kernel", "experts.up_kernel"]
        yield Link(kernels, ["experts.gate_up_proj"], AS_IS, order)
        yield Link(["gate_bias", "up_bias"], ["experts.gate_up_proj_bias"], AS_IS, order)
        yield Link(["experts.down_kernel"], ["experts.down_proj"], AS_IS)
        yield Link(["down_bias"], ["experts.down_proj_bias"], AS_IS)
