"""Qwen3.5's text models: Qwen3-Next with unfused projections, and a dense MLP or experts."""

from typing import Any, ClassVar

from kvlab.checkpoints.huggingface.families.gated_delta import DELTA_KEYS, GatedDeltaFamily


class Qwen35(GatedDeltaFamily):
    model_type, architecture = "qwen3_5_text", "Qwen3_5ForCausalLM"
    own_keys = DELTA_KEYS
    only: ClassVar[dict[str, Any]] = {"attn_output_gate": (True,)}


class Qwen35MoE(Qwen35):
    model_type, architecture = "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"
    keys = {setting: key for setting, key in Qwen35.keys.items() if setting != "mlp_width"}
    own_keys = DELTA_KEYS | {
        "moe.num_experts": "num_experts",
        "moe.top_k": "num_experts_per_tok",
        "moe.width": "moe_intermediate_size",
        "moe.shared_width": "shared_expert_intermediate_size",
    }
    fixed = Qwen35.fixed | {"moe.shared_gate": True}
    only = {**Qwen35.only, "norm_topk_prob": (True,), "mlp_only_layers": ([],)}
