"""Measures how the time of a short training command grows with the number of layers.

Each depth runs `kvlab train` in a new process, on simulated CPU devices and with no compilation
cache. The time includes importing, initialising, compiling, the steps, validating and saving.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common.flags import Parser


def seconds_to_train(flags: list[str], devices: int) -> tuple[float, float]:
    """Returns the command's seconds by the wall clock, and its CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("".join(f"Line {n} says that {n} is {n:x}.\n" for n in range(4000)))
        command = [sys.executable, "-m", "kvlab", "train", *flags]
        command += ["--data", str(text), "--out", f"{folder}/run"]
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "KVLAB_CACHE": f"{folder}/cache",
        }
        started, before = time.perf_counter(), _cpu_seconds_of_children()
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started, _cpu_seconds_of_children() - before


def _cpu_seconds_of_children() -> float:
    return os.times().children_user + os.times().children_system


def main() -> None:
    parser = Parser(__doc__)
    parser.add_size("--layers", [3, 30], "The depths. Ratios are to the first.")
    parser.add_size("--devices", 4, "Simulated devices.")
    parser.add_size("--steps", 3, "Optimiser steps.")
    parser.add_size("--preset", "tiny", "A preset or a YAML file.")
    parser.add_size("--attention", "lrkv", "The attention variant.")
    args = parser.parse_args()
    flags = [args.preset, "--attention", args.attention, "--steps", str(args.steps)]
    first = None
    for layers in args.layers:
        wall, cpu = seconds_to_train([*flags, "--set", f"num_layers={layers}"], args.devices)
        first = first or (wall, cpu)
        print(
            f"{layers} layers: {wall:.1f} s ({wall / first[0]:.2f}x), "
            f"{cpu:.1f} CPU s ({cpu / first[1]:.2f}x)"
        )


if __name__ == "__main__":
    main()
