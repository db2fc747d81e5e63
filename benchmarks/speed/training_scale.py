"""Measures how training scales: compiling with depth, memory with `context`, tokenising with cores.

Memory is the CPU compiler's count for simulated devices, and nothing runs for it.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.timing import time_interleaved
from benchmarks.speed.corpus_memory import write_corpus
from kvlab.configs.config import Config
from kvlab.data.corpus import Batch
from kvlab.model.building import abstract_model
from kvlab.parallel.mesh import make_mesh
from kvlab.train.planning import step_inputs
from kvlab.train.step import train_step
from kvlab.train.tasks.language_model import next_token_loss

PARTS = ["compiling", "memory", "tokenising"]


def compiled_step(config: Config, context: int = 1) -> tuple[Any, tuple[Any, ...]]:
    mesh = make_mesh({"context": context}, jax.devices()[:context])
    inputs = step_inputs(abstract_model(config), mesh)
    return train_step.lower(next_token_loss, config.train, *inputs, 0).compile(), inputs


def compiling(args: Any) -> None:
    steps = {}
    compiled_step(kvlab.preset("tiny", num_layers=1))  # so that imports are not timed
    for layers in args.layers:
        for scan in (False, True):
            config = kvlab.preset("tiny", num_layers=layers, train={"scan": scan, "remat": True})
            started = time.perf_counter()
            step, inputs = compiled_step(config)
            print(
                f"{layers} layers, scan={scan}: compiles in {time.perf_counter() - started:.1f} s"
            )
            steps[str(scan)] = _repeatable(step, inputs)
    seconds = time_interleaved(steps, rounds=3)
    print(
        f"A scanned step takes {seconds['True'] / seconds['False']:.2f} of an unrolled one's time"
    )


def _repeatable(step: Any, inputs: tuple[Any, ...]) -> Any:
    ones = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype), x.sharding), inputs)
    state, batch = list(ones[:2]), Batch(*ones[2])

    def work() -> Any:
        *state[:], metrics = step(*state, batch, 0)
        return metrics

    return work


def memory(args: Any) -> None:
    for attention in args.attention:
        train = {"batch_size": 1, "scan": True}
        config = kvlab.preset("tiny", attention=attention, context=args.context, train=train)
        one, four = (
            compiled_step(config, n)[0].memory_analysis().temp_size_in_bytes for n in (1, 4)
        )
        print(
            f"{attention}: temporaries of {one / 1e6:.1f} MB on one device, and "
            f"{four / 1e6:.1f} MB each at context=4 ({one / four:.2f} times less)"
        )


def tokenising(args: Any) -> None:
    cores, seconds = sorted(os.sched_getaffinity(0)), []
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(data := Path(folder, "corpus.jsonl"), args.megabytes)
        for count in (1, 2):
            flags = [
                "--data",
                data,
                "--tokenizer",
                args.tokenizer,
                "--out",
                Path(folder, str(count)),
            ]
            pin = functools.partial(os.sched_setaffinity, 0, cores[:count])
            started = time.perf_counter()
            command = [sys.executable, "-m", "kvlab", "tokenize", *map(str, flags)]
            subprocess.run(command, preexec_fn=pin, check=True, capture_output=True)
            seconds.append(time.perf_counter() - started)
    print(
        f"{args.megabytes} MB: {seconds[0]:.1f} s on one core, and {seconds[1]:.1f} s on two "
        f"({seconds[0] / seconds[1]:.2f} times as fast)"
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_size("--layers", [4, 40], "The depths to compile. The last is also timed.")
    parser.add_size("--context", 8192, "The tokens in a row.")
    parser.add_size("--attention", ["mha", "gqa", "mla", "kimi-linear"], "The variants.")
    parser.add_size("--megabytes", 100, "The size of the corpus.")
    parser.add_size("--tokenizer", "openai-community/gpt2", "The tokenizer.")
    args = parser.parse_args()
    if args.part == "memory":
        jax.config.update("jax_num_cpu_devices", 4)
    {"compiling": compiling, "memory": memory, "tokenising": tokenising}[args.part](args)


if __name__ == "__main__":
    main()
