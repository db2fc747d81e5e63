"""Greedy float32 decoding in kvlab and in transformers, taking turns in one process."""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import torch
import transformers

import kvlab


class Clock:
    """A streamer. `generate` calls it with the prompt, and then with each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_speed(model: Any, prompts: np.ndarray, steps: int) -> float:
    """Tokens per second after the first token, as kvlab counts them."""
    clock, tokens = Clock(), torch.tensor(prompts)
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": steps + 1, "do_sample": False, "streamer": clock}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return len(prompts) * steps / (clock.times[-1] - clock.times[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    ours = kvlab.load(arguments.model, "float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    print("batch  kvlab tokens/s  transformers tokens/s  ratio (median, range)")
    for batch in arguments.batches:
        # Rows differ, so that they go to different experts.
        shape = (batch, arguments.prompt_tokens)
        prompts = np.random.default_rng(0).integers(ours.config.vocab_size // 2, size=shape)
        speeds = []
        for _ in range(arguments.repeats):
            result = kvlab.generate(
                ours, prompts, max_new_tokens=arguments.steps + 1, temperature=0, ignore_eos=True
            )
            peer = transformers_speed(theirs, prompts, arguments.steps)
            speeds.append((result.decode_tokens_per_s or 0.0, peer))
        mine, peer = map(statistics.median, zip(*speeds, strict=True))
        ratios = [a / b for a, b in speeds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{batch:5}  {mine:14.1f}  {peer:21.1f}  {spread}", flush=True)


if __name__ == "__main__":
    main()
