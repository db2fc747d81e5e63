"""Measures greedy decoding throughput through `generate` in kvlab and transformers, in float32."""

import statistics
import time
from typing import Any

import numpy as np
import torch
import transformers

import kvlab
from benchmarks.common.flags import Parser


class Clock:
    """A transformers streamer that records when the prompt and each step's tokens arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_speed(model: Any, prompts: np.ndarray, steps: int) -> float:
    """Returns transformers' tokens per second after the first token, as kvlab counts throughput."""
    clock, tokens = Clock(), torch.tensor(prompts)
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": steps + 1, "do_sample": False, "streamer": clock}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return len(prompts) * steps / (clock.times[-1] - clock.times[1])


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = kvlab.load(arguments.model, "float32")
    peer_model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32
    )
    print("batch  kvlab tokens/s  transformers tokens/s  ratio (median, range)")
    for batch in arguments.batches:
        # Rows differ, so that they go to different experts.
        shape = (batch, arguments.prompt_tokens)
        prompts = np.random.default_rng(0).integers(model.config.vocab_size // 2, size=shape)
        speeds = []
        for _ in range(arguments.repeats):
            result = kvlab.generate(
                model, prompts, max_new_tokens=arguments.steps + 1, temperature=0, ignore_eos=True
            )
            peer = transformers_speed(peer_model, prompts, arguments.steps)
            speeds.append((result.decode_tokens_per_s or 0.0, peer))
        own, peer = map(statistics.median, zip(*speeds, strict=True))
        ratios = [a / b for a, b in speeds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{batch:5}  {own:14.1f}  {peer:21.1f}  {spread}", flush=True)


if __name__ == "__main__":
    main()
