"""Times changes to this GPU's entry in `kvlab.kernels_pallas.blocks`.

    python -m benchmarks.kernels.tune_blocks --out tuning.json [--only decode] [--changes FILE]

The shapes are not those that `benchmarks.accelerator` reports. Workers compile side by side and
take turns on the device, so a candidate that aborts the compiler costs only its own row.
"""

import argparse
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

from benchmarks.common.timing import device_profile
from kvlab.kernels_pallas import cases
from kvlab.kernels_pallas.blocks import gpu_blocks, trying

CASES = {
    "delta kda": cases.delta_rule(1, 6144, 32),
    "delta kda backward": cases.delta_rule(1, 6144, 32).with_backward(),
    "decode gqa": cases.decode("gqa", 12, 24576, 16, 8),
    "decode mla": cases.decode("mla", 48, 24576, 32, 512),
    "decode mla wide": cases.decode("mla", 24, 24576, 128, 512),
    "decode lrkv": cases.decode("factored", 12, 24576, 12, 51),
    "decode lrkv rebuilt": cases.decode("rebuilt", 12, 24576, 12, 51),
    "causal": cases.causal(2, 6144, 24, 2),
    "causal backward": cases.causal(2, 6144, 24, 2).with_backward(),
    "grouped": cases.grouped(49152, 64, 2048, 1536),
    "grouped backward": cases.grouped(49152, 64, 2048, 1536).with_backward(),
}
LAUNCHES = [(4, 2), (4, 3), (8, 2), (8, 3)]
DECODES = [(slots, size, 32, 1056, 4, 2) for slots in (32, 64, 128) for size in (72, 100, 200)]
# Each is tried alone. A file of changes maps a case to a list of {field: value} instead.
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
def _inputs_of(name: str) -> Any:
    return jax.jit(CASES[name].inputs).lower().compile()


def attempt(name: str, changes: dict[str, Any], lock: str) -> dict[str, Any]:
    table = gpu_blocks()
    for field, value in changes.items():
        kind = type(getattr(table, field))
        table = dataclasses.replace(table, **{field: getattr(kind, "_make", kind)(value)})
    with trying(table):
        run = CASES[name].compiled("gpu")
    make = _inputs_of(name)
    with FileLock(lock):
        work = functools.partial(run, *make())
        jax.block_until_ready(work())
        kernels = device_profile(work)  # the host's clock would count the other workers
        outputs = jax.tree.leaves(work())
        norms = [float(jnp.linalg.norm(x.ravel().astype("float32"))) for x in outputs]
    return {"seconds": sum(kernels.values()), "kernels": kernels, "norms": norms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="", help="The start of the cases' names.")
    parser.add_argument("--changes", type=Path)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--seconds", type=float, default=540, help="When to stop waiting.")
    args = parser.parse_args()
    alone = [{field: value} for field, values in OPTIONS.items() for value in values]
    changes = {
        name: [{}, *(x for x in alone if next(iter(x)).startswith(case.family))]
        for name, case in CASES.items()
    }
    changes = json.loads(args.changes.read_text()) if args.changes else changes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    deadline, rows = time.monotonic() + args.seconds, []
    usual: dict[str, list[float]] = {}
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(args.workers) as pool:
        jobs = [
            (name, change, pool.apply_async(attempt, (name, change, f"{folder}/lock")))
            for name in changes
            if name.startswith(args.only)
            for change in changes[name]
        ]
        for name, change, job in jobs:
            try:
                row = job.get(max(deadline - time.monotonic(), 0))
            except Exception as error:  # too much shared memory, mostly
                row = {"error": repr(error)[:300]}
            if "norms" in row and not np.allclose(
                row["norms"], usual.setdefault(name, row["norms"]), 1e-3
            ):
                row["error"] = "its outputs differ from the first candidate's"
            rows.append({"case": name, "changes": change} | row)
            args.out.write_text(json.dumps(rows, indent=1))
            print(name, change, row.get("error") or f"{1e3 * row['seconds']:.3f} ms", flush=True)


if __name__ == "__main__":
    main()
