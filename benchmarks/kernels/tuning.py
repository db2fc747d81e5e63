"""The rows of `benchmarks.accelerator` that search for faster block sizes.

The shapes differ from those that it reports, to avoid tuning for them.
"""

import functools
import statistics
from collections.abc import Mapping
from typing import Any

import jax

from benchmarks.common.jobs import Job, Measure
from benchmarks.common.timing import time_interleaved
from benchmarks.kernels import cases
from benchmarks.kernels.operations import fewer
from kvlab.kernels_pallas import blocks
from kvlab.kernels_pallas.checks import TOLERANCES, relative_error
from kvlab.kernels_pallas.target import in_mode

LEAST_GAIN = 1.03  # a smaller one may be noise


@functools.cache
def tuning_cases(shrink: int) -> dict[str, cases.Case]:
    """Returns the cases to tune, with their lengths divided by `shrink`."""
    time, slots, rows = (x // shrink for x in (6144, 24576, 49152))
    few = functools.partial(fewer, shrink=shrink)
    return {
        "delta kda": cases.delta_rule(1, time, few(32)),
        "delta kda backward": cases.delta_rule(1, time, few(32)).with_backward(),
        "decode gqa": cases.decode("gqa", few(12), slots, 16, 8),
        "decode mla": cases.decode("mla", few(48), slots, 32, 512),
        "decode mla wide": cases.decode("mla", few(24), slots, 128, 512),
        "decode lrkv": cases.decode("factored", few(12), slots, 12, 51),
        "decode lrkv rebuilt": cases.decode("rebuilt", few(12), slots, 12, 51),
        "causal": cases.causal(2, time, few(24), 2),
        "causal backward": cases.causal(2, time, few(24), 2).with_backward(),
        "grouped": cases.grouped(rows, few(64), 2048, 1536),
        "grouped backward": cases.grouped(rows, few(64), 2048, 1536).with_backward(),
    }


LAUNCHES = [(4, 2), (4, 3), (8, 2), (8, 3)]
DECODES = [(slots, size, 32, 1056, 4, 2) for slots in (32, 64, 128) for size in (72, 100, 200)]
# Each value is tried with the other fields unchanged.
GPU: dict[str, list[Any]] = {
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
MOSAIC: dict[str, list[Any]] = {
    "mosaic_first": [["decode_attention"], ["gated_delta_rule"]],
    "mosaic_decode": [(stages, 176, n) for stages in (2, 3, 4) for n in (528, 1056, 2112)],
    "mosaic_delta_stages": [2, 3],
}
TPU: dict[str, list[Any]] = {
    "delta_chunk": [32, 128],
    "delta_chunks": [4, 16],
    "decode_slots": [512, 2048, 4096],
    "decode_bytes": [1 << 20, 4 << 20],
    "causal_tokens": [256, 1024],
    "grouped": [256, 1024],
}


def jobs(platform: str, options: Mapping[str, list[Any]], shrink: int) -> dict[str, Job]:
    return {
        f"tune {field} = {value}": functools.partial(attempt, platform, {field: value}, shrink)
        for field, values in options.items()
        for value in values
    }


def attempt(platform: str, changes: dict[str, Any], shrink: int) -> Measure:
    """Compiles the cases that these changes may bear on, to time them against today's blocks."""
    present: Any = blocks.gpu_blocks() if platform == "gpu" else blocks.tpu_blocks()
    kernels = "mosaic" if changes.keys() <= {"mosaic_decode", "mosaic_delta_stages"} else "auto"
    pairs = {}
    for name, case in tuning_cases(shrink).items():
        if case.family in str(changes):
            before = _compiled(name, shrink, present, kernels)
            pairs[name] = before, _compiled(name, shrink, blocks.changed(present, changes), kernels)

    def measure() -> dict[str, Any]:
        gains, errors = {}, []
        for name, pair in pairs.items():
            inputs = _inputs_of(name, shrink)()
            before, after = (functools.partial(run, *inputs) for run in pair)
            errors.append(relative_error(after(), before()))
            seconds = time_interleaved({"before": before, "after": after})
            gains[name] = seconds["before"] / seconds["after"]
        agrees = all(x <= TOLERANCES["bfloat16"] for x in errors)
        return {"changes": changes, "gains": gains, "passed": agrees}

    return measure


@functools.cache
def _compiled(name: str, shrink: int, table: Any, kernels: str) -> Any:
    with in_mode(blocks=table, preferred=kernels):
        return tuning_cases(shrink)[name].compiled(None)


@functools.cache
def _inputs_of(name: str, shrink: int) -> Any:
    return jax.jit(tuning_cases(shrink)[name].inputs)


def is_better(row: Mapping[str, Any]) -> bool:
    """Returns whether a change is right, clearly speeds up some case, and slows none down."""
    gains = row["gains"].values() if row.get("passed") and "gains" in row else [0]
    return max(gains) >= LEAST_GAIN and min(gains) > 1 / LEAST_GAIN


def best_changes(rows: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each field's best value, from the rows that changed only that field."""
    better = [row for name, row in rows.items() if name.startswith("tune ") and is_better(row)]
    better.sort(key=lambda row: statistics.geometric_mean(row["gains"].values()))
    changes = {field: value for row in better for field, value in row["changes"].items()}
    first = sorted(x for row in better for x in row["changes"].get("mosaic_first", ()))
    return changes | ({"mosaic_first": first} if first else {})
