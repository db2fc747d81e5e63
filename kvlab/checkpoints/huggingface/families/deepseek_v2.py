"""DeepSeek-V2: multi-head latent attention, and experts with a softmax router."""

from kvlab.checkpoints.huggingface.families.base import needs_even_heads
from kvlab.checkpoints.huggingface.families.latent import EXPERT_COUNT_KEYS, MLA_KEYS, LatentFamily
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings, read_rope, write_rope
from kvlab.configs.config import Config


class DeepSeekV2(LatentFamily):
    model_type, architecture = "deepseek_v2", "DeepseekV2ForCausalLM"
    own_keys = MLA_KEYS | EXPERT_COUNT_KEYS
    aliases = {"n_routed_experts": "num_experts"}
    defaults = {"topk_method": "greedy", "first_k_dense_replace": 0, "routed_scaling_factor": 1}
    fixed = {"moe.renormalize": False}
    only = {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),  # DeepSeek's code and transformers disagree on true
    }

    def read(self, hub: HubConfig) -> Settings:
        ungrouped = {"moe.num_groups": 1, "moe.top_groups": 1}
        groups = ungrouped if hub["topk_method"] == "greedy" else {}
        return super().read(hub) | read_rope(hub, partial=False) | groups

    def write(self, config: Config) -> Settings:
        method = "group_limited_greedy" if config.moe.num_groups > 1 else "greedy"
        return super().write(config) | write_rope(config) | {"topk_method": method}

    def needs(self, config: Config) -> list[str]:
        return super().needs(config) + needs_even_heads(config)

    def rotates_neighbours(self, hub: HubConfig) -> bool:
        return True
