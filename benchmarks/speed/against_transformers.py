"""Times decoding, prefill and a training step in kvlab and in transformers, in float32.

    python -m benchmarks.speed.against_transformers HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

Both libraries decode from the same KV cache of random numbers. transformers runs its model in a
plain loop, which is faster than its `generate`, with the faster of its dynamic and static caches.
"""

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
from benchmarks.common.flags import Parser
from benchmarks.common.ratios import draw, print_speed_ups
from benchmarks.common.results import Results
from benchmarks.common.timing import peak_rates, require_agreement, time_interleaved
from kvlab.configs.sections import TrainConfig
from kvlab.data.corpus import Batch
from kvlab.model.decoder import Decoder
from kvlab.train.optimizer import init_optimizer
from kvlab.train.step import train_step
from kvlab.train.tasks.language_model import next_token_loss

STEPS, ROUNDS = 6, 3


def decoding(
    model: Decoder, peer_model: Any, batch: int, context: int, peaks: Any
) -> dict[str, Any]:
    """Times a decode step in both libraries, and checks that they choose the same tokens."""
    run_kvlab = Decoding(model, batch, context, STEPS, ROUNDS + 1)
    layers = run_kvlab.cache.layers
    caches = [
        transformers.DynamicCache(),
        transformers.StaticCache(peer_model.config, layers[0].capacity),
    ]
    for (index, layer), cache in itertools.product(enumerate(layers), caches):
        parts = (np.asarray(layer.parts[x])[..., :context].swapaxes(2, 3) for x in ("key", "value"))
        keys, values = (torch.tensor(x.copy(), device=peer_model.device) for x in parts)
        cache.update(keys, values, index)

    @torch.no_grad()
    def run_transformers(cache: Any, gaps: list[Any]) -> float:
        """Feeds kvlab's tokens to transformers, so that a tie cannot make the two diverge."""
        tokens = torch.tensor(run_kvlab.tokens, device=peer_model.device).long()
        for step in range(len(gaps), len(gaps) + STEPS):
            logits = peer_model(tokens[:, step, None], past_key_values=cache).logits[:, 0]
            gaps.append((logits.amax(1, True) - logits.gather(1, tokens[:, step + 1, None])).max())
        return float(max(gaps))

    peers = {
        type(cache).__name__: functools.partial(run_transformers, cache, []) for cache in caches
    }
    times = {
        x: y / STEPS for x, y in time_interleaved({"kvlab": run_kvlab, **peers}, ROUNDS, 0).items()
    }
    if not (gap := max(float(x) for run in peers.values() for x in run.args[1])) <= 0.01:
        raise SystemExit(f"kvlab chose a token whose logit is {gap:.3f} below transformers' best.")
    seconds = {"kvlab": times.pop("kvlab"), "transformers": min(times.values())}
    return {"seconds": seconds, "caches": times, "logit_gap": gap} | run_kvlab.roofline(peaks)


def prefill(model: Decoder, peer_model: Any, length: int) -> dict[str, Any]:
    """Times the prefill of one prompt in both libraries, and checks that their logits agree."""
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length))
    logits: dict[str, Any] = {}

    def run_kvlab() -> Any:
        logits["kvlab"] = kvlab.prefill(
            model, jnp.asarray(tokens), model.init_cache(*tokens.shape)
        )[0]
        return logits["kvlab"]

    @torch.inference_mode()
    def run_transformers() -> None:
        out = peer_model(torch.tensor(tokens, device=peer_model.device), logits_to_keep=1)
        logits["transformers"] = out.logits.cpu().numpy()

    seconds = time_interleaved({"kvlab": run_kvlab, "transformers": run_transformers}, ROUNDS, 0)
    return {
        "seconds": seconds,
        "difference": require_agreement(logits["kvlab"], logits["transformers"], 1e-3),
    }


def training(model: Decoder, peer_model: Any, length: int) -> dict[str, Any]:
    """Times an AdamW step with gradient clipping on two sequences. This updates both models."""
    rows = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, length + 1))
    ones = np.ones((2, length), np.int32)
    batch, config = Batch(rows[:, :-1], ones, rows[:, 1:], ones == 1), TrainConfig(batch_size=2)
    state = [model, init_optimizer(config, model)]
    losses: tuple[list[float], list[float]] = ([], [])
    optimizer = torch.optim.AdamW(peer_model.parameters(), lr=1e-5, fused=True)
    tokens = torch.tensor(rows, device=peer_model.device)

    def run_kvlab() -> None:
        *state[:], metrics = train_step(next_token_loss, config, *state, batch, jnp.array(0))
        losses[0].append(float(jax.block_until_ready((state, metrics))[1]["loss"]))

    def run_transformers() -> None:
        logits = peer_model(tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer_model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[1].append(loss.item())

    seconds = time_interleaved({"kvlab": run_kvlab, "transformers": run_transformers}, ROUNDS, 0)
    # The change in loss after the first update shows that the gradients agree too.
    first, second = ([np.array(x[0]), np.array(x[1] - x[0])] for x in losses)
    return {"seconds": seconds, "difference": require_agreement(first, second, 1e-2)}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model", help="A model with multi-head or grouped-query attention.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="", help="Runs only the rows whose names contain this.")
    parser.add_size("--batches", [1, 1, 8], "The batch size of each decode row.")
    parser.add_size("--contexts", [512, 4096, 2048], "The context length of each decode row.")
    parser.add_size("--prefill-tokens", 2048, "The length of the prefilled prompt.")
    parser.add_size("--train-tokens", 256, "The length of each training sequence.")
    args = parser.parse_args()
    if len(args.batches) != len(args.contexts):
        parser.error("give as many --batches as --contexts")
    path, peers = args.out / "against_transformers.json", ["transformers", "torch"]
    results = Results(path, {"model": args.model} | parser.changed_sizes(args), peers)
    model = kvlab.load(args.model, "float32")
    peer_model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    peer_model.to("cuda" if jax.default_backend() == "gpu" else "cpu")
    peaks = results.get("ceilings", lambda: peak_rates("float32"))
    rows: dict[str, Any] = {
        f"Decode, batch {b}, context {n:,}": functools.partial(
            decoding, model, peer_model, b, n, peaks
        )
        for b, n in zip(args.batches, args.contexts, strict=True)
    }
    rows[f"Prefill of {args.prefill_tokens:,} tokens"] = functools.partial(
        prefill, model, peer_model, args.prefill_tokens
    )
    rows["Training step"] = functools.partial(training, model, peer_model, args.train_tokens)
    for name in (name for name in rows if args.only in name):
        results.get(name, rows[name])
    print_speed_ups(results)
    draw(results)


if __name__ == "__main__":
    main()
