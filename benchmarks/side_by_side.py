"""Runs small training jobs at once, which one of them alone would leave a GPU idle for."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any


def run_all(function: Callable[..., Any], jobs: Iterable[tuple], workers: int) -> list[Any]:
    if workers == 1:
        return [function(*job) for job in jobs]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        return pool.starmap(function, jobs, chunksize=1)
