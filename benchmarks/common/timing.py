"""Clocks for work on any device, and the two ceilings that it is held against."""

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

Work = Callable[[], Any]


def in_turns(
    contenders: Mapping[str, Work],
    rounds: int = 5,
    round_seconds: float = 0.02,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    pick: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each one's median seconds per call, after a first call that compiles."""

    def clock(work: Work, calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = work()
        wait(result)
        return (time.perf_counter() - started) / calls

    calls, times = {}, collections.defaultdict(list)
    for name, work in contenders.items():
        clock(work, 1)
        calls[name] = max(1, round(round_seconds / clock(work, 1))) if round_seconds else 1
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(clock(work, calls[name]))
    return {name: pick(x) for name, x in times.items()}


def device_profile(work: Work, calls: int = 3) -> dict[str, float]:
    """Seconds per call in each of a GPU's kernels, the longest first."""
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


def ceilings(dtype: str) -> dict[str, float]:
    """Bytes per second of a copy (read plus written) and of a read, and FLOP/s of a product.

    Each is the best of several tries, since a busy machine would otherwise flatter every floor.
    """
    size = 2048 if jax.default_backend() == "cpu" else 8192
    key = jax.random.key(0)
    square = jax.random.normal(key, (size, size), dtype)
    large = jnp.tile(
        jax.random.normal(key, (size, size), jnp.float32), (1 << 28) // size**2
    ).ravel()
    # A CPU gives each matrix-vector product one core, and runs several at once.
    pieces, vector = jnp.split(large.reshape(-1, 1024), 4), jnp.ones(1024)
    read = jax.jit(lambda pieces, vector: [x @ vector for x in pieces])
    state, negate = [large + 0], jax.jit(jnp.negative, donate_argnums=0)
    product = jax.jit(jnp.matmul)

    def copy() -> Any:  # in place, or a CPU would be timed on mapping new pages
        state[0] = negate(state[0])
        return state[0]

    seconds = in_turns(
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
    if not (error := relative_error(found, expected)) <= tolerance:
        raise SystemExit(f"The outputs differ by {error:.1e}, so their times do not compare.")
    return error
