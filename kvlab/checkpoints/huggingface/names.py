"""Maps kvlab's arrays to a checkpoint's tensors, as far as families name them alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kvlab.checkpoints.huggingface.links import AS_IS, Link, prefixed, renamed_links
from kvlab.checkpoints.huggingface.settings import HubConfig
from kvlab.model.decoder import Decoder
from kvlab.model.weights import named_arrays

if TYPE_CHECKING:
    from kvlab.checkpoints.huggingface.families.base import Family

# Families, and versions of transformers, spell one tensor in several ways.
_TO_COMMON = {
    r"^(model|transformer)\.": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.forget_gate\.": ".",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.input_linear\.weight": ".experts.gate_up_proj",
    r"\.output_linear\.weight": ".experts.down_proj",
    r"\.router(\.layer)?\.": ".gate.",
}
_UNUSED = r"mtp\..*|h\.\d+\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq"

# Our modules to theirs, where that is all there is to say.
_BLOCK = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "mlp.shared_gate": "mlp.shared_expert_gate",
}


def common_name(name: str) -> str:
    for pattern, replacement in _TO_COMMON.items():
        name = re.sub(pattern, replacement, name)
    return name


def published_name(name: str, family: Family) -> str:
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    return name if name.startswith("lm_head") else family.prefix + name


def is_unused(name: str, hub: HubConfig) -> bool:
    """Multi-token-prediction layers, and buffers that older versions of transformers stored."""
    if layer := re.match(r"layers\.(\d+)\.", name):
        predictors = hub.get("num_nextn_predict_layers", hub.get("num_mtp_layers")) or 0
        if 0 <= int(layer[1]) - hub.get("num_hidden_layers", 0) < predictors:
            return True
    return re.fullmatch(_UNUSED, name) is not None


@dataclass(frozen=True)
class Table:
    """The links of one model. Where a layout has two forms, `is_stored` picks one."""

    model: Decoder
    family: Family
    hub: HubConfig
    is_stored: Callable[[str], bool]

    def links(self) -> list[Link]:
        """Written for every array that a model might have, and then cut to those that it has."""
        arrays = named_arrays(self.model)
        links = [
            replace(link, ours=[name for name in link.ours if name in arrays])
            for link in self.family.links(self)
            if link.ours[0] in arrays
        ]
        # Qwen3-Next stores gain - 1, except in its linear layers.
        return [
            replace(link, offset=self.family.gain_offset)
            if link.ours[0].endswith("gain") and "output_norm" not in link.ours[0]
            else link
            for link in links
        ]

    def embedding_links(self, embedding: str) -> Iterator[Link]:
        if self.model.config.tie_embeddings and not self.is_stored(embedding):
            embedding = "lm_head.weight" if self.is_stored("lm_head.weight") else embedding
        yield Link(["embedding"], [embedding], AS_IS)
        yield Link(["unembedding"], ["lm_head.weight"], AS_IS)

    def llama_style_links(self) -> Iterator[Link]:
        yield from self.embedding_links("embed_tokens.weight")
        yield from renamed_links({"final_norm": "norm"})
        for index, variant in enumerate(self.model.config.layer_variants):
            ours, theirs = f"blocks.{index}.", f"layers.{index}."
            yield from prefixed(ours, theirs, renamed_links(_BLOCK))
            yield from prefixed(f"{ours}mlp.", f"{theirs}mlp.", self._experts(theirs))
            layer = self.model.blocks[index].attention
            theirs += self.family.attention_prefix(variant)
            links = self.family.attention_links(self, variant, layer, theirs)
            yield from prefixed(f"{ours}attention.", theirs, links)

    def _experts(self, prefix: str) -> Iterator[Link]:
        moe = self.model.config.moe
        yield Link(["router.projection"], ["gate.weight"])
        yield Link(["router.correction"], ["gate.e_score_correction_bias"])
        shared = "shared_expert" if moe.shared_gate else "shared_experts"
        yield from renamed_links(
            {f"shared.{x}": f"{shared}.{x}_proj" for x in ("gate", "up", "down")}
        )
        fused = self.is_stored(f"{prefix}mlp.experts.gate_up_proj")
        if fused or self.family.fuses_experts:
            yield Link(["experts.gate_kernel", "experts.up_kernel"], ["experts.gate_up_proj"])
            yield Link(["experts.down_kernel"], ["experts.down_proj"])
            return
        for part in ("gate", "up", "down"):
            names = [f"experts.{expert}.{part}_proj.weight" for expert in range(moe.num_experts)]
            yield Link([f"experts.{part}_kernel"], names, stacked=True)
