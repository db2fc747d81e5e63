"""Peak resident memory of `kvlab.load` over an idle process, as a multiple of the weights.

It reads /proc, so it needs Linux.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from kvlab import load


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(name: str, dtype: str) -> float:
    jax.numpy.zeros(1).block_until_ready()  # an idle process has started its back end
    idle = _resident_bytes("VmRSS")
    weights = sum(x.nbytes for x in jax.tree.leaves(load(name, dtype)))
    return (_resident_bytes("VmHWM") - idle) / weights


def peak_over_weights(name: str, dtype: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        return new_process.submit(_measure, name, dtype).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    for model in parser.parse_args().models:
        for dtype in ("float32", "bfloat16"):
            print(f"{model} {dtype}: {peak_over_weights(model, dtype):.2f}", flush=True)
