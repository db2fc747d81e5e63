"""Runs small training jobs at once, which one of them alone would leave a GPU idle for."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from benchmarks.common.results import Results


def run_all(
    jobs: Mapping[str, Callable[[], Any]], workers: int, path: Path, settings: Mapping[str, Any]
) -> Results:
    """Keeps each job's result in `path` as it ends, and skips those that are there."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    results = Results(path, settings)
    if workers == 1:  # a TPU belongs to one process
        for name, measure in jobs.items():
            results.get(name, measure)
        return results
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        names = {pool.submit(job): name for name, job in jobs.items() if name not in results.rows}
        for job in as_completed(names):
            if not job.exception():
                results.get(names[job], job.result)
    for job in names:
        job.result()  # raises, now that the others are safe
    return results
