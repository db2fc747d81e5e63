"""The tables of tensor names."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvlab.checkpoints.huggingface.family import Family
from kvlab.checkpoints.huggingface.links import (
    AS_IS,
    CONVOLUTION,
    PER_HEAD,
    Link,
    interleave,
    neighbouring_pairs,
)
from kvlab.checkpoints.huggingface.settings import HubConfig
from kvlab.model.decoder import Decoder
from kvlab.model.weights import named_arrays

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
_LEAVES = {"kernel": "weight", "gain": "weight", "bias": "bias"}

# Our modules to theirs, where that is all there is to say.
_BLOCK = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "mlp.shared_gate": "mlp.shared_expert_gate",
}
_GPT2_BLOCK = {
    "attention_norm": "ln_1",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_GQA = {
    "key": "k_proj",
    "value": "v_proj",
    "output": "o_proj",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
}
_MLA = {
    "query_down": "q_a_proj",
    "query_latent_norm": "q_a_layernorm",
    "latent_norm": "kv_a_layernorm",
    "output": "o_proj",
}
_KDA = {
    "beta": "b_proj",
    "decay_down": "f_a_proj",
    "decay_up": "f_b_proj",
    "gate_down": "g_a_proj",
    "gate_up": "g_b_proj",
    "output_norm": "o_norm",
    "output": "o_proj",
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
        arrays, is_gpt2 = named_arrays(self.model), self.family.model_type == "gpt2"
        links = [
            replace(link, ours=[name for name in link.ours if name in arrays])
            for link in (self._gpt2() if is_gpt2 else self._usual())
            if link.ours[0] in arrays
        ]
        # Qwen3-Next stores gain - 1, except in its linear layers.
        return [
            replace(link, offset=self.family.gain_offset)
            if link.ours[0].endswith("gain") and "output_norm" not in link.ours[0]
            else link
            for link in links
        ]

    def _tables(self, embedding: str) -> Iterator[Link]:
        if self.model.config.tie_embeddings and not self.is_stored(embedding):
            embedding = "lm_head.weight" if self.is_stored("lm_head.weight") else embedding
        yield Link(["embedding"], [embedding], AS_IS)
        yield Link(["unembedding"], ["lm_head.weight"], AS_IS)

    def _gpt2(self) -> Iterator[Link]:
        yield from self._tables("wte.weight")
        yield Link(["position_table"], ["wpe.weight"], AS_IS)
        yield from _modules({"final_norm": "ln_f"})
        qkv = ["attention.query", "attention.key", "attention.value"]
        block = [*_modules(_GPT2_BLOCK), *_module(qkv, ["attn.c_attn"])]
        for index in range(self.model.config.num_layers):
            for link in _within(f"blocks.{index}.", f"h.{index}.", block):
                yield replace(link, layout=AS_IS)  # GPT-2 stores matrices as we do

    def _usual(self) -> Iterator[Link]:
        yield from self._tables("embed_tokens.weight")
        yield from _modules({"final_norm": "norm"})
        for index, variant in enumerate(self.model.config.layer_variants):
            ours, theirs = f"blocks.{index}.", f"layers.{index}."
            yield from _within(ours, theirs, _modules(_BLOCK))
            yield from _within(f"{ours}mlp.", f"{theirs}mlp.", self._experts(theirs))
            theirs += "linear_attn." if variant == "gdn" else "self_attn."
            table = {"mla": self._mla, "gdn": self._gdn, "kda": self._kda}.get(variant, self._gqa)
            layer = self.model.blocks[index].attention
            yield from _within(f"{ours}attention.", theirs, table(layer, theirs))

    def _gqa(self, layer: Any, prefix: str) -> Iterator[Link]:
        heads, width = layer.config.num_heads, layer.query.out_features
        order = None if layer.gate is None else interleave([width, width], heads)
        yield from _module(["query", "gate"], ["q_proj"], order=order)
        yield from _modules(_GQA)

    def _mla(self, layer: Any, prefix: str) -> Iterator[Link]:
        config, mla = layer.config, layer.config.mla
        query_order = key_order = None
        if self.family.rotates_neighbours(self.hub) and mla.rope_dim:
            query_order = neighbouring_pairs(config.head_dim, mla.rope_dim, config.num_heads)
            key_order = neighbouring_pairs(mla.latent, mla.rope_dim)
        query = "q_b_proj" if mla.query_latent else "q_proj"
        yield from _module(["query"], [query], order=query_order)
        yield from _module(["down"], ["kv_a_proj_with_mqa"], order=key_order)
        widths = [layer.key_up.out_features, layer.value_up.out_features]
        order = interleave(widths, config.num_heads)
        yield from _module(["key_up", "value_up"], ["kv_b_proj"], order=order)
        yield from _modules(_MLA)

    def _gdn(self, layer: Any, prefix: str) -> Iterator[Link]:
        keys, values = layer.key_heads * layer.key_dim, layer.heads * layer.value_dim
        order = interleave([keys, keys, values, values], layer.key_heads)
        yield from _module(["qkv", "gate"], ["in_proj_qkvz"], order=order)
        order = interleave([layer.heads, layer.heads], layer.key_heads)
        yield from _module(["beta", "decay_input"], ["in_proj_ba"], order=order)
        yield Link(["convolution.taps"], ["conv1d.weight"], CONVOLUTION)
        yield Link(["decay.log_rate"], ["A_log"])
        yield Link(["decay.bias"], ["dt_bias"])
        yield from _modules({"output_norm": "norm", "output": "out_proj"})

    def _kda(self, layer: Any, prefix: str) -> Iterator[Link]:
        yield from _module(["qkv"], ["q_proj", "k_proj", "v_proj"])
        parts = [""] if self.is_stored(f"{prefix}conv1d.weight") else ["q_", "k_", "v_"]
        yield Link(["convolution.taps"], [f"{part}conv1d.weight" for part in parts], CONVOLUTION)
        yield Link(["decay.log_rate"], ["A_log"], PER_HEAD)
        yield Link(["decay.bias"], ["dt_bias"])
        yield from _modules(_KDA)

    def _experts(self, prefix: str) -> Iterator[Link]:
        moe = self.model.config.moe
        yield Link(["router.projection"], ["gate.weight"])
        yield Link(["router.correction"], ["gate.e_score_correction_bias"])
        shared = "shared_expert" if moe.shared_gate else "shared_experts"
        yield from _modules({f"shared.{x}": f"{shared}.{x}_proj" for x in ("gate", "up", "down")})
        fused = self.is_stored(f"{prefix}mlp.experts.gate_up_proj")
        if fused or self.family.model_type == "granitemoe":
            yield Link(["experts.gate_kernel", "experts.up_kernel"], ["experts.gate_up_proj"])
            yield Link(["experts.down_kernel"], ["experts.down_proj"])
            return
        for part in ("gate", "up", "down"):
            names = [f"experts.{expert}.{part}_proj.weight" for expert in range(moe.num_experts)]
            yield Link([f"experts.{part}_kernel"], names, stacked=True)


def _module(ours: list[str], theirs: list[str], **options: Any) -> Iterator[Link]:
    for our_leaf, their_leaf in _LEAVES.items():
        yield Link(
            [f"{x}.{our_leaf}" for x in ours], [f"{x}.{their_leaf}" for x in theirs], **options
        )


def _modules(table: dict[str, str]) -> Iterator[Link]:
    for ours, theirs in table.items():
        yield from _module([ours], [theirs])


def _within(ours: str, theirs: str, links: Any) -> Iterator[Link]:
    for link in links:
        yield replace(
            link, ours=[ours + x for x in link.ours], theirs=[theirs + x for x in link.theirs]
        )
