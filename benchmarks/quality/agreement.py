"""Greedy tokens and perplexity of a pretrained model, in kvlab and in transformers."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import kvlab

PROMPT, STEPS, CONTEXT = "Explain why the sky is blue, step by step.", 64, 1024


@dataclass(frozen=True)
class Agreement:
    equal_greedy_tokens: int  # of STEPS
    perplexity: float
    transformers_perplexity: float


def measure(name: str, text: Path) -> Agreement:
    ours = kvlab.load(name, "float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    result = kvlab.generate(ours, PROMPT, max_new_tokens=STEPS, temperature=0, ignore_eos=True)
    pairs = zip(result.outputs[0].tokens, greedy_tokens(theirs, tokenizer), strict=True)
    return Agreement(
        sum(a == b for a, b in pairs),
        kvlab.perplexity(ours, text, context=CONTEXT, progress=False).perplexity,
        perplexity(theirs, tokenizer(text.read_text("utf-8")).input_ids),
    )


def greedy_tokens(model: Any, tokenizer: Any) -> list[int]:
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": PROMPT}]
        inputs = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(PROMPT, return_tensors="pt")
    model.generation_config.eos_token_id = None
    return model.generate(**inputs, max_new_tokens=STEPS, do_sample=False)[0, -STEPS:].tolist()


def perplexity(model: Any, tokens: list[int]) -> float:
    windows = [x[None] for x in torch.tensor(tokens).split(CONTEXT) if len(x) > 1]
    with torch.inference_mode():
        total = sum(model(x, labels=x).loss.item() * (x.numel() - 1) for x in windows)
    return math.exp(total / sum(x.numel() - 1 for x in windows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    print(measure(arguments.model, arguments.text))
