"""Times work on any device, and measures the peak bandwidth and FLOP/s that set its roofline."""

import collections
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from kvlab.kernels_pallas.checks import relative_error
from kvlab.kernels_pallas.target import is_interpreting

Work = Callable[[], Any]
PROBE_VALUES = 1 << 28  # a gibibyte of float32, far more than any processor's cache holds
PROBE_SIDES = {"cpu": 2048, "accelerator": 8192}  # of the square matrices that are multiplied


def time_interleaved(
    contenders: Mapping[str, Work],
    rounds: int = 5,
    round_seconds: float = 0.02,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    pick: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Returns each contender's seconds per call (by default the median), after a warm-up call.

    The contenders alternate within each round, so that changes in the machine's load affect all.
    """

    def clock(work: Work, calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = work()
        wait(result)
        return (time.perf_counter() - started) / calls

    if is_interpreting():  # whose times mean nothing
        return {name: clock(work, 1) for name, work in contenders.items()}
    calls, times = {}, collections.defaultdict(list)
    for name, work in contenders.items():
        clock(work, 1)
        calls[name] = max(1, round(round_seconds / clock(work, 1))) if round_seconds else 1
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(clock(work, calls[name]))
    return {name: pick(x) for name, x in times.items()}


def device_profile(work: Work, calls: int = 3) -> dict[str, float]:
    """Returns the seconds per call that each GPU kernel takes, the longest first."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready([work() for _ in range(calls)])
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    seconds: dict[str, float] = collections.defaultdict(float)
    for plane in (plane for plane in data.planes if "GPU" in plane.name):
        for line in (line for line in plane.lines if line.name.startswith("Stream")):
            for event in line.events:
                seconds[event.name[:40]] += event.duration_ns * 1e-9 / calls
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def peak_rates(dtype: str) -> dict[str, float]:
    """Measures the bandwidth of a copy (read plus written) and of a read, and matmul FLOP/s.

    Each is the best of several tries, since a busy machine would make the roofline too easy.
    """
    size = PROBE_SIDES["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    key = jax.random.key(0)
    square = jax.random.normal(key, (size, size), dtype)
    large = jnp.tile(
        jax.random.normal(key, (size, size), jnp.float32), PROBE_VALUES // size**2
    ).ravel()
    # A CPU gives each matrix-vector product one core, and runs several at once.
    pieces, vector = jnp.split(large.reshape(-1, 1024), 4), jnp.ones(1024)
    read = jax.jit(lambda pieces, vector: [x @ vector for x in pieces])
    state, negate = [large + 0], jax.jit(jnp.negative, donate_argnums=0)
    product = jax.jit(jnp.matmul)

    def copy() -> Any:  # in place, or a CPU would be timed on mapping new pages
        state[0] = negate(state[0])
        return state[0]

    seconds = time_interleaved(
        {
            "copy": copy,
            "read": lambda: read(pieces, vector),
            "dot": lambda: product(square, square),
        },
        rounds=9,
        pick=min,
    )
    return {
        "copy_bytes_per_s": 2 * large.nbytes / seconds["copy"],
        "read_bytes_per_s": large.nbytes / seconds["read"],
        "flops_per_s": 2 * size**3 / seconds["dot"],
    }


def require_agreement(found: Any, expected: Any, tolerance: float) -> float:
    """Returns the relative error between two outputs, and exits if it exceeds the tolerance."""
    if not (error := relative_error(found, expected)) <= tolerance:
        raise SystemExit(f"The outputs differ by {error:.1e}, so their timings are not comparable.")
    return error
