"""DeepSeek-V3: multi-head latent attention, and experts with a sigmoid router."""

from kvlab.checkpoints.huggingface.families.latent import EXPERT_COUNT_KEYS, MLA_KEYS, LatentFamily
from kvlab.checkpoints.huggingface.settings import HubConfig, Settings, read_rope, write_rope
from kvlab.configs.config import Config


class DeepSeekV3(LatentFamily):
    model_type, architecture = "deepseek_v3", "DeepseekV3ForCausalLM"
    own_keys = MLA_KEYS | EXPERT_COUNT_KEYS | {"moe.renormalize": "norm_topk_prob"}
    aliases = {"n_routed_experts": "num_local_experts"}
    defaults = {"n_group": 8, "topk_group": 4, "norm_topk_prob": True}
    fixed = {"moe.router": "sigmoid"}
    only = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    def read(self, hub: HubConfig) -> Settings:
        return super().read(hub) | read_rope(hub, partial=False)

    def write(self, config: Config) -> Settings:
        return super().write(config) | write_rope(config) | {"num_nextn_predict_layers": 0}

    def rotates_neighbours(self, hub: HubConfig) -> bool:
        return bool(hub.get("rope_interleave", True))
