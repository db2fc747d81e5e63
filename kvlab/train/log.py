"""Checks that each training step's metrics are finite, and logs them at intervals."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from kvlab.errors import KvlabError

Metrics = dict[str, float]


class Diverged(KvlabError):
    """Raised when a training metric is NaN or infinite."""


def check_finite(step: int, metrics: Metrics) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise Diverged(f"Training stopped at step {step}: {name} is {json.dumps(value)}.")


class Log:
    """Collects training metrics and throughput, and passes every `every`-th row to the sinks.

    `rates` maps each per-second metric to its amount per step, such as the tokens in a batch.
    """

    def __init__(
        self,
        rows: list[Metrics],
        every: int,
        rates: Metrics,
        sinks: Sequence[Callable[[Metrics], None]],
    ) -> None:
        self.rows, self._every, self._rates, self._sinks = rows, every, rates, sinks
        self._started = time.monotonic() - (rows[-1]["seconds"] if rows else 0)
        self._pending: tuple[int, dict[str, jax.Array]] | None = None
        self._mark: tuple[int, float] | None = None  # (step, time) at the timing interval's start

    def add(self, step: int, metrics: dict[str, jax.Array]) -> None:
        """Queues a step's metrics. They are read one step later, so the devices never idle."""
        self.flush()
        self._pending = (step, metrics)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Excludes the enclosed time, such as validation or saving, from the throughput."""
        jax.block_until_ready(self._pending)
        paused = time.monotonic()
        yield
        if self._mark:
            self._mark = (self._mark[0], self._mark[1] + time.monotonic() - paused)

    def flush(self, **validation: float) -> None:
        """Fetches the metrics that `add` queued, and raises `Diverged` if any is not finite.

        They are logged at step 1, at every `every`-th step, and whenever `validation` metrics are
        given, which join the same row.
        """
        if self._pending is None:
            return
        (step, pending), self._pending = self._pending, None
        metrics = {
            name: float(pending[name]) for name in sorted(pending, key="loss".__ne__)
        } | validation
        check_finite(step, metrics)
        mark, now = self._mark, time.monotonic()
        self._mark = mark or (step, now)  # the first step compiles, so it is never timed
        if validation or step == 1 or step % self._every == 0:
            if mark and now > mark[1]:
                steps_per_s = (step - mark[0]) / (now - mark[1])
                metrics |= {name: steps_per_s * amount for name, amount in self._rates.items()}
            self.rows.append({"step": step, **metrics, "seconds": round(now - self._started, 3)})
            self._mark = (step, now)
            for sink in self._sinks:
                sink(self.rows[-1])
