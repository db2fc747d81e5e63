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


@functools.cache
def write_on_every_host() -> None:
    """Replaces JAX's writer, which has no setting for this, with one that takes a lock instead."""
    write = compiler._cache_write
    # JAX's own code, whose arguments differ between releases, in the belief that it is process 0.
    first = SimpleNamespace(global_state=SimpleNamespace(process_id=0))
    write_as_first = FunctionType(write.__code__, write.__globals__ | {"distributed": first})

    def write_in_turn(*arguments: Any, **named: Any) -> None:
        with contextlib.ExitStack() as stack:
            (write_as_first if _lock_cache(stack) else write)(*arguments, **named)

    compiler._cache_write = write_in_turn


def _lock_cache(stack: contextlib.ExitStack) -> bool:
    """Locks the cache, which hosts may share. A bucket and some file systems have no locks."""
    if not (folder := jax.config.values["jax_compilation_cache_dir"]):
        return False
    try:
        import fcntl

        fcntl.flock(stack.enter_context(Path(folder, ".hosts.lock").open("a")), fcntl.LOCK_EX)
    except (ImportError, OSError):
        return False
    return True
