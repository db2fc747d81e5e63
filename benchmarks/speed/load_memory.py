"""Measures the peak resident memory that `kvlab.load` adds, as a multiple of the weights' size.

The measurement reads /proc, so it needs Linux.
"""

import jax

from benchmarks.common.flags import Parser
from benchmarks.common.processes import in_new_process, resident_bytes
from kvlab import load


def _measure(name: str, dtype: str) -> float:
    jax.numpy.zeros(1).block_until_ready()  # so that the baseline includes JAX's back end
    idle = resident_bytes("VmRSS")
    weights = sum(x.nbytes for x in jax.tree.leaves(load(name, dtype)))
    return (resident_bytes("VmHWM") - idle) / weights


def peak_over_weights(name: str, dtype: str) -> float:
    """Loads the model in a new process, and returns its added peak memory over its weights."""
    return in_new_process(_measure, name, dtype)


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
