"""Answers recall prompts with NVIDIA's kvpress, under the presses that shrink the cache's arrays.

A press cuts a layer's cache after that layer has attended, so the context's forward pass is the
same under all of them. It therefore runs once, and presses that keep equally many tokens decode
as one batch.
"""

import collections
import importlib.metadata
from collections.abc import Collection, Sequence
from typing import Any

import kvpress
import torch
import transformers

from kvlab.data.tokenizers import Tokenizer
from kvlab.eval.recall_prompts import RecallPrompt

Layers = list[tuple[torch.Tensor, torch.Tensor]]  # keys and values, [batch, head, slot, width]


def make_presses(removed: float) -> dict[str, Any]:
    """Returns the presses that need no weights trained for the model, at kvpress's defaults.

    Left out are those that only mask, and those that need the question or eager attention.
    """
    return {
        "full": kvpress.KnormPress(0),
        "SnapKV": kvpress.SnapKVPress(removed),
        "StreamingLLM": kvpress.StreamingLLMPress(removed),
        "TOVA": kvpress.TOVAPress(removed),
        "KeyDiff": kvpress.KeyDiffPress(removed),
        "ExpectedAttention": kvpress.ExpectedAttentionPress(removed),
        "Knorm": kvpress.KnormPress(removed),
        # With its defaults, a short context leaves no room for a pyramid, and it becomes SnapKV.
        "PyramidKV": kvpress.PyramidKVPress(removed, window_size=8, beta=8),
        "ChunkKV": kvpress.ChunkKVPress(kvpress.SnapKVPress(removed)),
        "EntropyGatedChunkKV": kvpress.EntropyGatedChunkKVPress(kvpress.SnapKVPress(removed)),
        "Compactor": kvpress.CompactorPress(removed),
        "CUR": kvpress.CURPress(removed),
        "LagKV": kvpress.LagKVPress(removed),
        "Leverage": kvpress.LeverageScorePress(removed),
        "NonCausalAttn": kvpress.NonCausalAttnPress(removed),
        "Cap": kvpress.CapPress(removed),
        "Random": kvpress.RandomPress(removed),
        "CriticalKV": kvpress.CriticalKVPress(
            kvpress.ExpectedAttentionPress(removed, use_vnorm=False)
        ),
        "Block": kvpress.BlockPress(kvpress.KeyDiffPress(removed)),
        "Merging": kvpress.MergingPress(kvpress.SnapKVPress(removed)),
    }


class _EveryPress(kvpress.BasePress):
    """Collects what each press would keep of each layer, and leaves the cache as it is."""

    def __init__(self, presses: dict[str, Any]) -> None:
        self.presses, self.kept = presses, collections.defaultdict[str, Layers](list)

    def post_init_from_model(self, model: Any) -> None:
        for press in self.presses.values():
            press.post_init_from_model(model)

    def compress(self, module: Any, hidden: Any, keys: Any, values: Any, *rest: Any) -> Any:
        for name, press in self.presses.items():
            self.kept[name].append(press.compress(module, hidden, keys, values, *rest))
        return keys, values


def _attend(module: Any, query: Any, key: Any, value: Any, _: Any, **options: Any) -> Any:
    """Attends causally. transformers' own mask assumes that all layers hold equally many tokens."""
    new, slots = query.shape[2], key.shape[2]
    mask = None if new == slots else torch.ones(new, slots, dtype=torch.bool).tril(slots - new)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=options["scaling"], enable_gqa=True
    )
    return output.transpose(1, 2), None


def load(name: str) -> Any:
    transformers.AttentionInterface.register("by_layer", _attend)
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="by_layer"
    )


@torch.inference_mode()
def answer_with_presses(
    model: Any,
    prompts: Sequence[RecallPrompt],
    share: float,
    tokenizer: Tokenizer,
    stop_tokens: Collection[int],
) -> dict[str, dict[str, Any]]:
    """Returns each press's greedy answers and peak bytes, keeping `share` of each context."""
    torch.manual_seed(0)  # some presses draw random sketches
    presses, version = make_presses(1 - share), importlib.metadata.version("kvpress")
    rows: dict[str, Any] = {
        x: {"answers": [], "cache_bytes": 0, "kvpress": version} for x in presses
    }
    for prompt in prompts:
        context = torch.tensor(prompt.tokens[None, : prompt.context_length]).long()
        with (every := _EveryPress(presses))(model):
            model.model(context, past_key_values=transformers.DynamicCache())
        batches = collections.defaultdict(list)
        for name, layers in every.kept.items():
            batches[tuple(keys.shape[2] for keys, _ in layers)].append(name)
        for names in batches.values():
            outputs, size = _decode(model, [every.kept[x] for x in names], prompt, stop_tokens)
            for name, tokens in zip(names, outputs, strict=True):
                rows[name]["answers"].append(tokenizer.decode(tokens))
                rows[name]["cache_bytes"] = max(rows[name]["cache_bytes"], size)
    return rows


def _decode(
    model: Any, rows: list[Layers], prompt: RecallPrompt, stop_tokens: Collection[int]
) -> tuple[list[list[int]], int]:
    """Reads the question after each row's cache, and returns the answers and one row's bytes."""
    cache = transformers.DynamicCache()
    for index, layers in enumerate(zip(*rows, strict=True)):
        cache.update(*map(torch.cat, zip(*layers, strict=True)), index)
    tokens = torch.tensor(prompt.tokens[prompt.context_length :]).long().expand(len(rows), -1)
    positions = torch.arange(prompt.context_length, len(prompt.tokens))[None]
    outputs: list[list[int]] = [[] for _ in rows]
    running = set(range(len(rows)))
    for _ in range(prompt.max_new_tokens):
        step = model(tokens, past_key_values=cache, position_ids=positions, logits_to_keep=1)
        tokens, positions = step.logits.argmax(dim=-1), positions[:, -1:] + 1
        running = {row for row in running if int(tokens[row]) not in stop_tokens}
        for row in running:
            outputs[row].append(int(tokens[row]))
        if not running:
            break
    return outputs, sum(x.keys.nbytes + x.values.nbytes for x in cache.layers) // len(rows)
