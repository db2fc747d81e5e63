"""Runs small training jobs in parallel processes, since one alone leaves a GPU mostly idle."""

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
    """Runs the jobs that have no result in `path` yet, and saves each result as its job ends."""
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
        job.result()  # raises a job's error, now that the other results are saved
    return results
