"""The tokens that SnapKV and StreamingLLM keep of a prompt, in kvlab and in NVIDIA's kvpress."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import kvpress
import numpy as np
import torch
import transformers

import kvlab
from kvlab.inference.prompts import read_prompts

LENGTH, KEPT = 512, 128


def cached_keys(model: Any, tokens: np.ndarray, press: Any) -> torch.Tensor:
    """[layer, head, slot, key]"""
    cache = transformers.DynamicCache()
    with torch.inference_mode(), press(model) if press else contextlib.nullcontext():
        model(torch.tensor(tokens[None]).long(), past_key_values=cache)
    return torch.stack([layer.keys[0] for layer in cache.layers])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    ours = kvlab.load(arguments.model, "float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokens = ours.require_tokenizer().encode(arguments.text.read_text("utf-8"))[:LENGTH]
    every_key, ratio = cached_keys(theirs, tokens, None), 1 - KEPT / LENGTH
    # Our budget also holds the next token.
    pairs = {
        kvlab.SnapKV(budget=KEPT + 1, interval=1): kvpress.SnapKVPress(ratio, 32, 5),
        kvlab.StreamingLLM(budget=KEPT + 1): kvpress.StreamingLLMPress(ratio, 4),
    }
    for policy, press in pairs.items():
        chosen = torch.cdist(cached_keys(theirs, tokens, press), every_key).argmin(dim=-1).numpy()
        stats = read_prompts(ours, [tokens], 1, None, policy).kept.stats.values()
        kept = np.array(
            [layer_stats.per_slot.parts["position"][0, :, 0, :KEPT] for layer_stats in stats]
        )
        shared = (kept[..., None] == chosen[..., None, :]).any(axis=-1)
        print(f"{policy.name}: {shared.sum():,} of {shared.size:,} kept slots are the same")


if __name__ == "__main__":
    main()
