"""Decoding, prefill and a training step in float32, taking turns with transformers.

    python -m benchmarks.speed.against_transformers HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

Both decode from the same cache of random numbers. The peer runs its model in a bare loop, which
is faster than its `generate`, with the better of its two caches.
"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import kvlab
from benchmarks.common.decoder_state import Decoding
from benchmarks.common.ratios import draw
from benchmarks.common.results import Results
from benchmarks.common.timing import ceilings, in_turns, require_agreement
from kvlab.configs.training import TrainConfig
from kvlab.data.corpus import Batch
from kvlab.model.decoder import Decoder
from kvlab.train.optimizer import init_optimizer
from kvlab.train.step import train_step
from kvlab.train.tasks.language_model import next_token_loss

STEPS, ROUNDS = 6, 3


def decoding(ours: Decoder, theirs: Any, batch: int, context: int, limits: Any) -> dict[str, Any]:
    mine = Decoding(ours, batch, context, STEPS, ROUNDS + 1)
    layers = mine.state.kept.cache.layers
    caches = [
        transformers.DynamicCache(),
        transformers.StaticCache(theirs.config, layers[0].capacity),
    ]
    for (index, layer), cache in itertools.product(enumerate(layers), caches):
        parts = (np.asarray(layer.parts[x])[..., :context].swapaxes(2, 3) for x in ("key", "value"))
        keys, values = (torch.tensor(x.copy(), device=theirs.device) for x in parts)
        cache.update(keys, values, index)

    @torch.no_grad()
    def peer(cache: Any, gaps: list[Any]) -> float:
        """It is fed kvlab's tokens, so that a tie between two does not part their ways."""
        tokens = torch.tensor(np.asarray(mine.state.tokens), device=theirs.device).long()
        for step in range(len(gaps), len(gaps) + STEPS):
            logits = theirs(tokens[:, step, None], past_key_values=cache).logits[:, 0]
            gaps.append((logits.amax(1, True) - logits.gather(1, tokens[:, step + 1, None])).max())
        return float(max(gaps))

    peers = {type(cache).__name__: functools.partial(peer, cache, []) for cache in caches}
    times = {x: y / STEPS for x, y in in_turns({"kvlab": mine, **peers}, ROUNDS, 0).items()}
    if not (gap := max(float(x) for run in peers.values() for x in run.args[1])) <= 0.01:
        raise SystemExit(f"kvlab chose a token whose logit is {gap:.3f} below the peer's best.")
    seconds = {"kvlab": times.pop("kvlab"), "transformers": min(times.values())}
    return {"seconds": seconds, "caches": times, "logit_gap": gap} | mine.floors(limits)


def prefill(ours: Decoder, theirs: Any) -> dict[str, Any]:
    tokens = np.random.default_rng(0).integers(ours.config.vocab_size, size=(1, 2048))
    logits: dict[str, Any] = {}

    def mine() -> Any:
        logits["ours"] = kvlab.prefill(ours, jnp.asarray(tokens), ours.init_cache(*tokens.shape))[0]
        return logits["ours"]

    @torch.inference_mode()
    def peer() -> None:
        out = theirs(torch.tensor(tokens, device=theirs.device), logits_to_keep=1)
        logits["theirs"] = out.logits.cpu().numpy()

    seconds = in_turns({"kvlab": mine, "transformers": peer}, ROUNDS, 0)
    return {
        "seconds": seconds,
        "difference": require_agreement(logits["ours"], logits["theirs"], 1e-3),
    }


def training(ours: Decoder, theirs: Any) -> dict[str, Any]:
    """AdamW with clipping, on 2 rows of 256 tokens. It changes both models."""
    rows = np.random.default_rng(0).integers(ours.config.vocab_size, size=(2, 257))
    ones = np.ones((2, 256), np.int32)
    batch, config = Batch(rows[:, :-1], ones, rows[:, 1:], ones == 1), TrainConfig(batch_size=2)
    state = [ours, init_optimizer(config, ours)]
    losses: tuple[list[float], list[float]] = ([], [])
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=1e-5, fused=True)
    tokens = torch.tensor(rows, device=theirs.device)

    def mine() -> None:
        *state[:], metrics = train_step(next_token_loss, config, *state, batch, jnp.array(0))
        losses[0].append(float(jax.block_until_ready((state, metrics))[1]["loss"]))

    def peer() -> None:
        logits = theirs(tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[1].append(loss.item())

    seconds = in_turns({"kvlab": mine, "transformers": peer}, ROUNDS, 0)
    # What the first update did to the loss shows that the gradients agree too.
    first, second = ([np.array(x[0]), np.array(x[1] - x[0])] for x in losses)
    return {"seconds": seconds, "difference": require_agreement(first, second, 1e-2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="With MHA or GQA.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="", help="A part of the rows' names.")
    args = parser.parse_args()
    path, peers = args.out / "against_transformers.json", ["transformers", "torch"]
    results, ours = Results(path, {"model": args.model}, peers), kvlab.load(args.model, "float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    theirs.to("cuda" if jax.default_backend() == "gpu" else "cpu")
    limits = results.get("ceilings", lambda: ceilings("float32"))
    rows: dict[str, Any] = {
        f"Decode, batch {b}, context {n:,}": functools.partial(decoding, ours, theirs, b, n, limits)
        for b, n in ((1, 512), (1, 4096), (8, 2048))
    }
    rows["Prefill of 2,048 tokens"] = functools.partial(prefill, ours, theirs)
    rows["Training step"] = functools.partial(training, ours, theirs)
    for name in (name for name in rows if args.only in name):
        results.get(name, rows[name])
    draw(results)


if __name__ == "__main__":
    main()
