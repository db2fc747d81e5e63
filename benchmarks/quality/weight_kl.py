"""Measures what each weight dtype costs: KL from the exact model, bytes, and a decode step's time.

    python -m benchmarks.quality.weight_kl MODEL prose.jsonl code.jsonl --out runs/weights.json

`calibrated` is int4 from `kvlab quantise`. `--speed` adds the timings, which need no texts.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kvlab
from benchmarks.common.decoder_state import Decoding, per_step
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.common.texts import first_windows
from kvlab.attention import Context
from kvlab.model.block import count_params
from kvlab.model.decoder import Decoder, head_of
from kvlab.model.losses import divergences
from kvlab.model.memory import bytes_of
from kvlab.model.split import split

ROUNDS, STEPS, CACHED = 7, 8, 256
_block = jax.jit(lambda layer, _, x, context: layer.module(x, context)[0], static_argnums=1)


def final_states(model: Decoder, window: np.ndarray) -> jax.Array:
    """Goes a layer at a time, so that equal layers compile once."""
    ones = jnp.ones((1, len(window)), "int32")
    x = model.embed(jnp.asarray(window[None]), context := Context(ones.cumsum(axis=1) - 1, ones))
    for layer in split(model).layers:
        x = layer.run(_block, None, x, context)
    return model.final_norm(x)


def against_exact(name: str, dtype: str, texts: Any, exact: Any, head: Any) -> dict[str, Any]:
    if dtype == "calibrated":
        model = kvlab.quantise(name, progress=False).model
    else:
        model = kvlab.load(name, weight_dtype=dtype)

    def kl(window: np.ndarray, original: jax.Array) -> float:
        return float(
            jax.jit(divergences)(model, final_states(model, window), original, head).mean()
        )

    by_window = {kind: [*map(kl, texts[kind], exact()[kind])] for kind in texts}
    return {"kl": by_window, "share_of_bf16": bytes_of(model) / (2 * count_params(model))}


def step_seconds(name: str, dtypes: list[str], batch: int) -> dict[str, float]:
    models = {x or "exact": kvlab.load(name, weight_dtype=x) for x in (None, *dtypes)}
    return per_step(
        {x: Decoding(y, batch, CACHED, STEPS, ROUNDS + 1) for x, y in models.items()}, ROUNDS
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="*", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dtypes", nargs="+", default=["int8", "int4", "calibrated"])
    parser.add_argument("--speed", nargs="*", type=int, default=[], help="Batch sizes to time.")
    parser.add_size("--context", 1024, "Tokens in a window.")
    parser.add_size("--windows", 3, "Windows of each text.")
    args = parser.parse_args()
    if not (args.texts or args.speed):
        parser.error("Give texts to score, or --speed.")
    names = {"model": args.model, "texts": [x.name for x in args.texts]}
    results, model = Results(args.out, names | parser.changed_sizes(args)), kvlab.load(args.model)
    texts = first_windows(model.require_tokenizer(), args.texts, args.context, args.windows)
    exact = functools.cache(lambda: {x: [final_states(model, y) for y in texts[x]] for x in texts})
    for dtype in args.dtypes if texts else ():
        measure = functools.partial(against_exact, args.model, dtype, texts, exact, head_of(model))
        row = results.get(dtype, measure, show=False)
        kinds = ", ".join(f"{kind} {np.mean(x):.4f}" for kind, x in row["kl"].items())
        every = np.concatenate([*row["kl"].values()])
        print(
            f"{dtype}: {row['share_of_bf16']:.3f} of bfloat16's bytes. KL {every.mean():.4f} ± "
            f"{every.std(ddof=1) / len(every) ** 0.5:.4f} ({kinds})",
            flush=True,
        )
    for batch in args.speed:
        plain = [x for x in args.dtypes if x != "calibrated"]
        seconds = results.get(
            f"Batch {batch}", functools.partial(step_seconds, args.model, plain, batch)
        )
        ratios = ", ".join(f"{x} {seconds[x] / seconds['exact']:.2f}" for x in plain)
        print(
            f"Batch {batch}: {1e3 * seconds['exact']:.1f} ms in {model.dtype}. Times that: {ratios}"
        )


if __name__ == "__main__":
    main()
