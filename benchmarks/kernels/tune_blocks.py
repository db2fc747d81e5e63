"""Searches for faster block sizes than this GPU's entry in `kvlab.kernels_pallas.blocks`.

    python -m benchmarks.kernels.tune_blocks --out tuning.json [--only decode] [--changes FILE]

The shapes differ from those that `benchmarks.accelerator` reports, to avoid tuning for them. Worker
processes compile in parallel and use the GPU one at a time, so a candidate that crashes the
compiler loses only its own result. Without a GPU the kernels are interpreted, and not timed.
"""

import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from filelock import FileLock

from benchmarks.common.flags import Parser
from benchmarks.common.timing import device_profile
from kvlab.kernels_pallas import cases, interpret
from kvlab.kernels_pallas.blocks import gpu_blocks, trying


@functools.cache
def tuning_cases(shrink: int) -> dict[str, cases.Case]:
    """Returns the cases to tune, with their lengths divided by `shrink`."""
    time, slots, rows = (x // shrink for x in (6144, 24576, 49152))
    return {
        "delta kda": cases.delta_rule(1, time, 32),
        "delta kda backward": cases.delta_rule(1, time, 32).with_backward(),
        "decode gqa": cases.decode("gqa", 12, slots, 16, 8),
        "decode mla": cases.decode("mla", 48, slots, 32, 512),
        "decode mla wide": cases.decode("mla", 24, slots, 128, 512),
        "decode lrkv": cases.decode("factored", 12, slots, 12, 51),
        "decode lrkv rebuilt": cases.decode("rebuilt", 12, slots, 12, 51),
        "causal": cases.causal(2, time, 24, 2),
        "causal backward": cases.causal(2, time, 24, 2).with_backward(),
        "grouped": cases.grouped(rows, 64, 2048, 1536),
        "grouped backward": cases.grouped(rows, 64, 2048, 1536).with_backward(),
    }


LAUNCHES = [(4, 2), (4, 3), (8, 2), (8, 3)]
DECODES = [(slots, size, 32, 1056, 4, 2) for slots in (32, 64, 128) for size in (72, 100, 200)]
# Each value is tried with the other fields unchanged. A --changes file replaces this table.
OPTIONS: dict[str, list[Any]] = {
    "delta_chunk": [32, 64],
    "delta_columns": [16, 32, 64],
    "delta_pair_columns": [32, 64, 128],
    "delta_decay_backward_columns": [32, 64],
    "delta_pair": [(4, 1), (8, 1)],
    "delta_solve": [(4, 1), (8, 1)],
    "delta_scan": LAUNCHES,
    "delta_solve_backward": [(4, 1), (8, 1)],
    "delta_decay_backward": [(4, 1), (8, 1)],
    "decode_one_part": DECODES,
    "decode_two_parts": DECODES,
    "decode_rebuilt": DECODES,
    "causal_tokens": [(64, 64), (128, 64), (128, 128)],
    "causal": LAUNCHES,
    "causal_backward_tokens": [(64, 32), (64, 64), (128, 32), (128, 64)],
    "causal_backward": LAUNCHES,
    "grouped_tile": [(64, 128, 64), (128, 128, 64), (128, 256, 64)],
    "grouped": LAUNCHES,
}


@functools.cache
def _inputs_of(name: str, shrink: int) -> Any:
    return jax.jit(tuning_cases(shrink)[name].inputs).lower().compile()


def attempt(name: str, changes: dict[str, Any], shrink: int, lock: str) -> dict[str, Any]:
    """Times one case with changed block sizes, and returns its outputs' norms for comparison."""
    table = gpu_blocks()
    for field, value in changes.items():
        kind = type(getattr(table, field))
        table = dataclasses.replace(table, **{field: getattr(kind, "_make", kind)(value)})
    on_gpu = jax.default_backend() == "gpu"
    with trying(table), contextlib.nullcontext() if on_gpu else interpret("gpu"):
        run = tuning_cases(shrink)[name].compiled("gpu")
    make = _inputs_of(name, shrink)
    with FileLock(lock):
        work = functools.partial(run, *make())
        jax.block_until_ready(work())
        # Wall time would include the other workers' compiling.
        kernels = device_profile(work) if on_gpu else {}
        outputs = jax.tree.leaves(work())
        norms = [float(jnp.linalg.norm(x.ravel().astype("float32"))) for x in outputs]
    return {"seconds": sum(kernels.values()) or None, "kernels": kernels, "norms": norms}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--only", default="", help="Runs only the cases whose names start with this."
    )
    parser.add_argument(
        "--changes", type=Path, help="JSON that maps a case to a list of {field: value}."
    )
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--seconds", type=float, default=540, help="The time limit for the search.")
    parser.add_size("--shrink", 1, "Divides the sequence lengths by this number.")
    args = parser.parse_args()
    single_changes = [{field: value} for field, values in OPTIONS.items() for value in values]
    changes = {
        name: [{}, *(x for x in single_changes if next(iter(x)).startswith(case.family))]
        for name, case in tuning_cases(args.shrink).items()
    }
    changes = json.loads(args.changes.read_text()) if args.changes else changes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    args.out.parent.mkdir(parents=True, exist_ok=True)
    deadline, rows = time.monotonic() + args.seconds, []
    first_norms: dict[str, list[float]] = {}
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(args.workers) as pool:
        jobs = [
            (name, change, pool.apply_async(attempt, (name, change, args.shrink, f"{folder}/lock")))
            for name in changes
            if name.startswith(args.only)
            for change in changes[name]
        ]
        for name, change, job in jobs:
            try:
                row = job.get(max(deadline - time.monotonic(), 0))
            except Exception as error:  # usually the blocks need too much shared memory
                row = {"error": repr(error)[:300]}
            if "norms" in row and not np.allclose(
                row["norms"], first_norms.setdefault(name, row["norms"]), 1e-3
            ):
                row["error"] = "its outputs differ from the first candidate's"
            rows.append({"case": name, "changes": change} | row)
            args.out.write_text(json.dumps(rows, indent=1))
            seconds = row.get("seconds")
            timing = (
                f"{1e3 * seconds:.3f} ms" if seconds else "interpreted without a GPU, not timed"
            )
            print(name, change, row.get("error") or timing, flush=True)


if __name__ == "__main__":
    main()
