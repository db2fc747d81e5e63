"""Counts the TPU kernels' grid steps and bytes through memory, from their traced programs.

    python -m benchmarks.kernels.tpu_counts

These are counts, not times, and need no TPU. A kernel reads each operand and writes each result
once, and so does each transpose around it. Elementwise work outside the kernels, which XLA fuses
with its neighbours, is left out. "Least" is each input read once, and each output written once.
"""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend

from benchmarks.common.flags import Parser
from benchmarks.kernels import cases
from kvlab.kernels_pallas import interpret


def equations(program: Any) -> Iterator[Any]:
    for equation in program.eqns:
        yield equation
        if equation.primitive.name != "pallas_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)


def counts(case: cases.Case) -> dict[str, float]:
    with interpret("tpu"):
        program = jax.make_jaxpr(functools.partial(case.run, "tpu"))(*jax.eval_shape(case.inputs))
    found: dict[str, float] = collections.defaultdict(int)
    for equation in equations(program.jaxpr):
        if (kind := equation.primitive.name) in ("pallas_call", "transpose"):
            arrays = [x.aval for x in (*equation.invars, *equation.outvars)]
            found[kind] += sum(x.size * x.dtype.itemsize for x in arrays) / case.bytes
        if kind == "pallas_call":
            found["kernels"] += 1
            found["steps"] += math.prod(equation.params["grid_mapping"].grid)
    return found


def main() -> None:
    parser = Parser(__doc__)
    parser.add_size("--tokens", 8192, "The length of a row, and of the cache.")
    tokens = parser.parse_args().tokens
    table = {
        "KDA, 24 heads": cases.delta_rule(1, tokens, 24),
        "KDA, with backward": cases.delta_rule(1, tokens, 24).with_backward(),
        "KDA step, batch 128, 32 heads": cases.delta_rule(128, 1, 32),
        "Decode GQA 32/8, batch 16": cases.decode("gqa", 16, tokens, 32, 8),
    }
    print("| Work | Kernels | Grid steps | Their bytes over the least | Transposes' bytes |")
    print("|---|---|---|---|---|")
    for name, case in table.items():
        x = counts(case)
        ratios = f"{x['pallas_call']:.2f} | {x['transpose']:.2f}"
        print(f"| {name} | {x['kernels']} | {x['steps']:,} | {ratios} |")


if __name__ == "__main__":
    main()
