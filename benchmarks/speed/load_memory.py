"""Measures the peak resident memory that `kvlab.load` adds, as a multiple of the weights' size.

The measurement reads /proc, so it needs Linux.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks.common.flags import Parser
from kvlab import load


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(name: str, dtype: str) -> float:
    jax.numpy.zeros(1).block_until_ready()  # so that the baseline includes JAX's back end
    idle = _resident_bytes("VmRSS")
    weights = sum(x.nbytes for x in jax.tree.leaves(load(name, dtype)))
    return (_resident_bytes("VmHWM") - idle) / weights


def peak_over_weights(name: str, dtype: str) -> float:
    """Loads the model in a new process, and returns its added peak memory over its weights."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        return new_process.submit(_measure, name, dtype).result()


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_size("--dtypes", ["float32", "bfloat16"], "The dtypes to load in.")
    args = parser.parse_args()
    for model in args.models:
        for dtype in args.dtypes:
            print(f"{model} {dtype}: {peak_over_weights(model, dtype):.2f}", flush=True)


if __name__ == "__main__":
    main()
