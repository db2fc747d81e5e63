"""Solves and scores each method at each ratio, and keeps the report up to date."""

import math
import time
from dataclasses import replace

from kvlab.errors import KvlabError
from kvlab.eval.frontier import results
from kvlab.eval.frontier.measuring import Bench
from kvlab.eval.frontier.methods import Method
from kvlab.eval.frontier.report import write_report
from kvlab.eval.frontier.results import Frontier, Point, Skipped
from kvlab.eval.frontier.sizes import peak_bytes, sized_as_bf16
from kvlab.eval.frontier.solving import Setup, Solver
from kvlab.report.provenance import Provenance

_SECONDS_BETWEEN_REPORTS = 60


class Sweep:
    """One run of `frontier`. `original` loads its model, and all points share `flags`."""

    def __init__(
        self,
        solver: Solver,
        bench: Bench,
        original: str,
        flags: list[str],
        ratios: list[float],
        provenance: Provenance,
    ) -> None:
        self.solver, self.bench, self.ratios, self.provenance = solver, bench, ratios, provenance
        self.original, self.flags = original, flags
        self.full_bytes = peak_bytes(sized_as_bf16(solver.model), None, None, solver.tokens)
        self.tokens = [len(x) - 1 for x in bench.text.windows]
        self.durations: list[float] = []  # of the points that were not stored

    def run(self, plan: list[tuple[Method, float | None]]) -> Frontier:
        setup, full = self._point(Method("full"), None, "The full cache")
        full = replace(full, **self.bench.test(setup))
        points, skipped, reported = list[Point](), list[Skipped](), time.monotonic()
        for done, (method, ratio) in enumerate(plan):
            label = self._label(method, ratio, done, len(plan))
            try:
                setup, point = self._point(method, ratio, label)
                points.append(point)  # which stays, even if a task then refuses it
                points[-1] = replace(point, **self.bench.test(setup))
            except KvlabError as error:
                if _is_the_machines(error):
                    raise
                skipped.append(Skipped(method.name, ratio, str(error)))
            if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                self._report(full, points, skipped)
                reported = time.monotonic()
        return self._report(full, points, skipped)

    def _label(self, method: Method, ratio: float | None, done: int, total: int) -> str:
        label = f"Point {done + 1} of {total}, {method.name}" + (f" at {ratio:g}×" if ratio else "")
        if not self.durations:
            return label
        minutes = math.ceil((total - done) * sum(self.durations) / len(self.durations) / 60)
        return f"{label}, about {minutes} min of scoring left"

    def _point(self, method: Method, ratio: float | None, label: str) -> tuple[Setup, Point]:
        setup = self.solver.solve(method, ratio and self.full_bytes / ratio)
        is_new, start = not self.bench.has_scored(setup), time.monotonic()
        row = self.bench.measure(setup, label)
        self.durations += [time.monotonic() - start] * is_new
        models = ["--model", self.original, "--kl"]
        if setup.folder:
            models = ["--model", str(setup.folder), "--reference", self.original]
        return setup, Point(
            method=method.name,
            ratio=self.full_bytes / row["cache_bytes"],
            target_ratio=ratio,
            budget=setup.policy.budget if setup.policy else None,
            flags=[*models, *self.flags, *setup.flags],
            **results.quality(row.pop("loss"), row.pop("kl"), self.tokens, self.bench.text.kinds),
            **row,
        )

    def _report(self, full: Point, points: list[Point], skipped: list[Skipped]) -> Frontier:
        result = Frontier(
            self.full_bytes,
            full,
            results.with_frontier_marked(points),
            skipped,
            results.advice(points, self.ratios, self.tokens),
            sum(self.tokens),
            self.bench.context,
            self.bench.out / "report.html",
        )
        write_report(result, self.provenance)
        return result


def _is_the_machines(error: BaseException) -> bool:
    """Returns whether an error came from the disk or the memory, and so is no method's failure.

    TensorStore reports a full disk as a ValueError, so any cause from outside kvlab counts.
    """
    if isinstance(earlier := error.__cause__ or error.__context__, KvlabError):
        return _is_the_machines(earlier)
    return error.__cause__ is not None or isinstance(earlier, OSError | MemoryError)
