"""Checks every step's metrics, and records some."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from kvlab.errors import KvlabError

Metrics = dict[str, float]


class Diverged(KvlabError):
    pass


def check_finite(step: int, metrics: Metrics) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise Diverged(f"Training stopped at step {step}: {name} is {json.dumps(value)}.")


class Log:
    def __init__(
        self,
        rows: list[Metrics],
        every: int,
        rates: Metrics,
        sinks: Sequence[Callable[[Metrics], None]],
    ) -> None:
        """`rates` holds what one step amounts to, for each figure that is given per second."""
        self.rows, self._every, self._rates, self._sinks = rows, every, rates, sinks
        self._started = time.monotonic() - (rows[-1]["seconds"] if rows else 0)
        self._held: tuple[int, dict[str, jax.Array]] | None = None
        self._mark: tuple[int, float] | None = None  # from where speed is measured

    def add(self, step: int, metrics: dict[str, jax.Array]) -> None:
        """A step is read only when the next is queued, so that the devices always have work."""
        self.flush()
        self._held = (step, metrics)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For validating and saving, which are no part of the training speed."""
        jax.block_until_ready(self._held)
        paused = time.monotonic()
        yield
        if self._mark:
            self._mark = (self._mark[0], self._mark[1] + time.monotonic() - paused)

    def flush(self, **validation: float) -> None:
        if self._held is None:
            return
        (step, held), self._held = self._held, None
        metrics = {name: float(held[name]) for name in sorted(held, key="loss".__ne__)} | validation
        check_finite(step, metrics)
        mark, now = self._mark, time.monotonic()
        self._mark = mark or (step, now)  # the first step compiles, so it is never timed
        if validation or step == 1 or step % self._every == 0:
            if mark and now > mark[1]:
                pace = (step - mark[0]) / (now - mark[1])
                metrics |= {name: pace * amount for name, amount in self._rates.items()}
            self.rows.append({"step": step, **metrics, "seconds": round(now - self._started, 3)})
            self._mark = (step, now)
            for sink in self._sinks:
                sink(self.rows[-1])
