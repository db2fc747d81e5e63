"""Lets every process of a job write JAX's persistent compilation cache.

JAX leaves the writing to process 0, so a host with a disk of its own would compile at every start.
"""

import contextlib
import functools
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import jax
from jax._src import compiler

_LOCK_SECONDS = 10


@functools.cache
def write_on_every_host() -> None:
    """Replaces JAX's writer, which has no setting for this, with one that lacks its check."""
    import filelock  # the kernels import this module, and need only JAX and NumPy

    write = compiler._cache_write
    first = SimpleNamespace(global_state=SimpleNamespace(process_id=0))
    write_as_first = FunctionType(write.__code__, write.__globals__ | {"distributed": first})

    def write_in_turn(*arguments: Any, **named: Any) -> None:
        folder = jax.config.values["jax_compilation_cache_dir"]
        if not folder or "://" in str(folder):  # a bucket is shared, and has no locks
            write(*arguments, **named)
            return
        # Processes may share a disk. One that cannot have the lock only compiles again next time.
        lock = filelock.FileLock(Path(folder, ".hosts.lock"), timeout=_LOCK_SECONDS)
        with contextlib.suppress(OSError, NotImplementedError), lock:
            write_as_first(*arguments, **named)

    compiler._cache_write = write_in_turn
