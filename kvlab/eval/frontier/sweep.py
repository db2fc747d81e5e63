"""Solves and scores a frontier's points in turn, and keeps its report up to date."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from kvlab.errors import KvlabError
from kvlab.eval.frontier import results
from kvlab.eval.frontier.advice import advice, with_frontier_marked
from kvlab.eval.frontier.measuring import Bench
from kvlab.eval.frontier.methods import Method, parse_method
from kvlab.eval.frontier.report import write_report
from kvlab.eval.frontier.results import Frontier, Point, Skipped
from kvlab.eval.frontier.solving import Setup, Solver, peak_bytes, sized_as_bf16
from kvlab.report.provenance import Provenance

Plan = list[tuple[Method, float | None]]  # with each method's ratio, unless it has one size
_SECONDS_BETWEEN_REPORTS = 60
_LONG_ANSWER = 8  # tokens
_BASELINE = "streaming"


def sweep(
    plan: Plan,
    ratios: list[float],
    solver: Solver,
    bench: Bench,
    provenance: Provenance,
    on_report: Callable[[Frontier], None] | None,
) -> Frontier:
    """Scores the full cache, every point, and a sliding window as their baseline."""
    full_bytes = peak_bytes(sized_as_bf16(solver.model), None, None, solver.tokens)
    tokens, documents = [len(x) - 1 for x in bench.text.windows], bench.documents
    points, baseline, skipped = list[Point](), list[Point](), list[Skipped]()
    whole = solver.solve(Method("full"), None)
    wanted = bench.on_questions(whole, "The full cache")
    sizes = [len(x.answer) for document in documents for x in document.questions]
    answers = [size for size, is_right in zip(sizes, wanted, strict=True) if is_right]

    def score(method: Method, ratio: float | None, setup: Setup, label: str) -> Point:
        right = bench.on_questions(setup, label) if answers else []
        found, spec = bench.on_text(setup, label), setup.engine.spec
        held = found["cache_bytes"] + found.get("host_cache_bytes", 0) + spec.shared_bytes
        return Point(
            method=method.name,
            ratio=full_bytes / found["cache_bytes"],
            total_ratio=full_bytes / held,
            shared_bytes=spec.shared_bytes,
            target_ratio=ratio,
            budget=spec.policy.budget if spec.policy else None,
            flags=setup.flags,
            **results.answers(right, wanted, documents),
            **results.quality(found.pop("loss"), found.pop("kl"), tokens, bench.text.kinds),
            **found,
        )

    def report() -> Frontier:
        marked = with_frontier_marked(points + baseline)
        result = Frontier(
            full_bytes,
            full,
            marked[: len(points)],
            skipped,
            advice(points + baseline, ratios, tokens),
            sum(tokens),
            bench.context,
            bench.folder.path / "report.html",
            baseline=marked[len(points) :],
            questions=len(sizes),
            answers=len(answers),
            long_answers=sum(x >= _LONG_ANSWER for x in answers),
        )
        write_report(result, provenance)
        return result

    full = replace(score(Method("full"), None, whole, "The full cache"), **bench.on_tasks(whole))
    steps = [(*x, points) for x in plan] + [(*x, baseline) for x in _baselines(plan, ratios)]
    reported, durations = time.monotonic(), list[float]()
    for done, (method, ratio, found) in enumerate(steps):
        if done and time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
            so_far, reported = report(), time.monotonic()
            if on_report:
                on_report(so_far)
        label = f"Point {done + 1} of {len(steps)}, {method.name}"
        label += f" at {ratio:g}×" if ratio else ""
        if durations:
            minutes = math.ceil((len(steps) - done) * statistics.fmean(durations) / 60)
            label += f", about {minutes} min of scoring left"
        try:
            setup = solver.solve(method, ratio and full_bytes / ratio)
            is_new, start = setup.key not in bench.folder.measurements, time.monotonic()
            found.append(score(method, ratio, setup, label))  # it stays even if a task refuses it
            found[-1] = replace(found[-1], **bench.on_tasks(setup))
            durations += [time.monotonic() - start] * is_new
        except KvlabError as error:
            if _is_system_failure(error):
                raise
            if found is points:
                skipped.append(Skipped(method.name, ratio, str(error)))
    return report()


def _baselines(plan: Plan, ratios: list[float]) -> Plan:
    """Returns a sliding window at the least, the middle and the greatest ratio above 1."""
    if any(method.name == _BASELINE for method, _ in plan):
        return []
    ratios = [x for x in ratios if x > 1]
    chosen = ratios and sorted({ratios[0], ratios[len(ratios) // 2], ratios[-1]})
    return [(parse_method(_BASELINE), ratio) for ratio in chosen]


def _is_system_failure(error: BaseException) -> bool:
    """Returns whether an error came from the disk or the memory, rather than from a method.

    TensorStore reports a full disk as a ValueError, so any cause from outside kvlab counts.
    """
    if isinstance(earlier := error.__cause__ or error.__context__, KvlabError):
        return _is_system_failure(earlier)
    return error.__cause__ is not None or isinstance(earlier, OSError | MemoryError)
