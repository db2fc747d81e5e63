"""Compares a pretrained model's greedy tokens and perplexity in kvlab and in transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import kvlab
from benchmarks.common.flags import Parser

PROMPT, STEPS, CONTEXT = "Explain why the sky is blue, step by step.", 64, 1024


@dataclass(frozen=True)
class Agreement:
    equal_greedy_tokens: int  # out of those generated
    perplexity: float
    transformers_perplexity: float


def measure(
    name: str, text: Path, steps: int = STEPS, context: int = CONTEXT, max_tokens: int | None = None
) -> Agreement:
    model = kvlab.load(name, "float32")
    peer_model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    result = kvlab.generate(model, PROMPT, max_new_tokens=steps, temperature=0, ignore_eos=True)
    pairs = zip(result.outputs[0].tokens, greedy_tokens(peer_model, tokenizer, steps), strict=True)
    bos = [x for x in tokenizer("a").input_ids[:1] if x == tokenizer.bos_token_id]
    tokens = tokenizer(text.read_text("utf-8")).input_ids[:max_tokens]
    own = kvlab.perplexity(model, text, context=context, max_tokens=max_tokens, progress=False)
    return Agreement(
        sum(a == b for a, b in pairs), own.perplexity, perplexity(peer_model, tokens, context, bos)
    )


def greedy_tokens(model: Any, tokenizer: Any, steps: int) -> list[int]:
    """Returns the tokens that a transformers model generates greedily after `PROMPT`."""
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": PROMPT}]
        inputs = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(PROMPT, return_tensors="pt")
    model.generation_config.eos_token_id = None
    return model.generate(**inputs, max_new_tokens=steps, do_sample=False)[0, -steps:].tolist()


def perplexity(model: Any, tokens: list[int], context: int, bos: Sequence[int] = ()) -> float:
    """Returns a transformers model's perplexity over windows that each start with any `bos`."""
    pieces = torch.tensor(tokens[len(bos) :]).split(context - len(bos))
    windows = [torch.tensor([[*bos, *x.tolist()]]) for x in pieces if len(bos) + len(x) > 1]
    with torch.inference_mode():
        total = sum(model(x, labels=x).loss.item() * (x.numel() - 1) for x in windows)
    return math.exp(total / sum(x.numel() - 1 for x in windows))


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_size("--steps", STEPS, "Greedy tokens to compare.")
    parser.add_size("--context", CONTEXT, "Tokens in each perplexity window.")
    parser.add_argument("--max-tokens", type=int, help="Of the text. Default: all.")
    args = parser.parse_args()
    print(measure(args.model, args.text, args.steps, args.context, args.max_tokens))


if __name__ == "__main__":
    main()
