"""Runs a benchmark's rows in a worker process, so that a crash or a hang costs only one row.

The supervisor never starts JAX's devices, since only one process can hold a TPU.
"""

import contextlib
import itertools
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common.results import FORMAT_VERSION, Results
from kvlab.io.files import read_versioned, write_versioned

Measure = Callable[[], dict[str, Any]]
Job = Callable[[], Measure]  # compiles in any thread, and returns what measures the row
# A worker's exit statuses, beside 0. Any other is a crash.
BAD_FLAGS, ROWS_FAILED, RESTART = 2, 3, 75
_RUNNING, _WAITING = {"unfinished": "running"}, {"unfinished": "compiling beside other rows"}


def has_failed(row: Any) -> bool:
    return "failure" in row or not row.get("passed", True)


def run_jobs(
    jobs: Mapping[str, Job], results: Results, deadline: float, alone: bool = False
) -> list[str]:
    """Measures the rows that are missing, and returns those for which there was no time.

    Rows compile side by side. If that ends the process, the next one takes them one at a time.
    With `alone`, each row has a process to itself.
    """
    names = [name for name in jobs if "unfinished" in results.rows.get(name, _WAITING)]
    while names and time.monotonic() < deadline:
        fresh = itertools.takewhile(lambda name: name not in results.rows, names)
        batch = list(fresh)[: 1 if alone else min(os.cpu_count() or 1, 12)] or names[:1]
        for name in batch:
            results.put(name, _WAITING if len(batch) > 1 else _RUNNING)
        with ThreadPoolExecutor(len(batch)) as pool:  # all compiling ends before any timing
            compiled = {name: pool.submit(jobs[name]) for name in batch}
        for name, job in compiled.items():
            results.put(names.pop(0), _RUNNING)
            try:
                row = job.result()()
            except Exception as error:
                row = {"failure": f"{error!r:.500}"}
            results.put(name, row)
            print(name, {x: y for x, y in row.items() if x != "kernels"}, flush=True)
            # After a kernel's fault, a GPU fails every later call of the same process.
            if alone or ("failure" in row and not job.exception()):
                raise SystemExit(RESTART)
    return names


def supervise(command: Callable[[], list[str]], path: Path, row_seconds: float) -> int:
    """Starts workers until one finishes, and returns its exit status. They write to `path`."""
    replace_rows(path, lambda x: x == _RUNNING, None)  # an interrupted command is no row's fault
    while True:
        before = _rows(path)
        status = _watch(command(), path, row_seconds)
        if status in (0, BAD_FLAGS, ROWS_FAILED):
            return status
        if _rows(path) == before and status != RESTART:
            return status or 1  # no row is to blame
        if status != RESTART:
            ended = f"it ended its process, with status {status}"
            row = {"failure": f"it hung for {row_seconds:g} s" if status is None else ended}
            replace_rows(path, lambda x: x == _RUNNING, row)


def replace_rows(path: Path, chosen: Callable[[Any], bool], row: Any) -> None:
    """Replaces the chosen rows of a results file, or deletes them if `row` is None."""
    if names := [name for name, x in _rows(path).items() if chosen(x)]:
        content = read_versioned(path, FORMAT_VERSION)
        for name in names:
            del content["rows"][name]
            if row is not None:
                content["rows"][name] = row
                print(name, row, flush=True)
        write_versioned(path, content, FORMAT_VERSION)


def _rows(path: Path) -> dict[str, Any]:
    return read_versioned(path, FORMAT_VERSION)["rows"] if path.exists() else {}


def _watch(command: list[str], path: Path, row_seconds: float) -> int | None:
    """Returns the worker's exit status, or None if it was stopped for writing no row in time."""
    worker, started = subprocess.Popen(command), time.time()
    try:
        while (
            time.time() < max(started, path.stat().st_mtime if path.exists() else 0) + row_seconds
        ):
            if worker.poll() is not None:
                return worker.returncode
            time.sleep(0.1)
        return None
    except BaseException:  # Ctrl-C or SIGTERM. Killing a kernel's check would count against it.
        worker.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(10)
        raise
    finally:
        worker.kill()
        worker.wait()
