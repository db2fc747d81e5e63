"""Times decoding and prefill with sliding windows in every layer, against none, by context.

    python -m benchmarks.speed.sliding_window --out FOLDER

The weights and the KV caches are random numbers. Prefill is one forward pass without the head.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import kvlab
from benchmarks.common.decoder_state import Decoding, per_step
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.common.timing import time_interleaved
from kvlab.model.building import for_inference
from kvlab.model.decoder import Decoder

SHAPES = {"attention": "gqa", "num_layers": 4, "num_heads": 8, "head_dim": 64, "mlp": "swiglu"}
BATCH, STEPS, ROUNDS = 4, 8, 5


@jax.jit
def prefill(model: Decoder, tokens: jax.Array) -> jax.Array:
    return model.hidden_states(tokens).hidden


def measure(models: dict[str, Decoder], context: int) -> dict[str, Any]:
    """Returns each model's cache bytes for a row, and its seconds for a step and a prompt token."""
    runs = {name: Decoding(x, BATCH, context, STEPS, ROUNDS + 1) for name, x in models.items()}
    tokens = np.zeros((1, context), np.int32)
    passes = {name: functools.partial(prefill, x, tokens) for name, x in models.items()}
    return {
        "cache_bytes": {name: run.cache.nbytes // BATCH for name, run in runs.items()},
        "decode": per_step(runs, ROUNDS),
        "prefill": {name: x / context for name, x in time_interleaved(passes, 1, 0).items()},
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_size("--contexts", [1024, 4096, 16384], "Context lengths.")
    parser.add_size("--window", 512, "Tokens in the window.")
    parser.add_size("--width", 512, "The models' width.")
    args = parser.parse_args()
    shapes = SHAPES | {"width": args.width, "mlp_width": 2 * args.width, "window_size": args.window}
    results = Results(args.out / "sliding_window.json", shapes)
    models = {
        name: for_inference(kvlab.build(kvlab.preset("tiny", **shapes, window_layers=layers)))
        for name, layers in {"full": (), "windowed": "all"}.items()
    }
    for context in args.contexts:
        results.get(str(context), functools.partial(measure, models, context))


if __name__ == "__main__":
    main()
