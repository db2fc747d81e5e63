"""Lets every process of a job write JAX's persistent compilation cache.

JAX leaves the writing to process 0, so a host with a disk of its own would compile at every start.
"""

import contextlib
import functools
from collections.abc import Iterator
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
        with _locked_cache() as is_locked:
            (write_as_first if is_locked else write)(*arguments, **named)

    compiler._cache_write = write_in_turn


@contextlib.contextmanager
def _locked_cache() -> Iterator[bool]:
    """Yields whether it could lock the cache, which hosts may share. A bucket has no locks."""
    folder, is_locked = jax.config.values["jax_compilation_cache_dir"], False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            if folder:
                file = stack.enter_context(Path(folder, ".hosts.lock").open("a"))
                fcntl.flock(file, fcntl.LOCK_EX)
                is_locked = True
        yield is_locked
