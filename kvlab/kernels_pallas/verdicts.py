"""Stores the results of the kernels' checks under KVLAB_CACHE, so that later runs repeat none.

A folder holds those of one kind of device, one set of versions and one state of the kernels'
source. It is only a cache: a file that cannot be read or written costs a check, and nothing else.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import signal
import threading
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax

from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.kernels_pallas.target import target_kind

FORMAT_VERSION = 1
KILLED = "the process ended while it ran"
_COMPILERS = (
    *("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin"),
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc"),
)


@dataclass(frozen=True)
class Verdict:
    """The result of comparing one back end with XLA, on one class of call."""

    operation: str
    backend: str
    implementation: str  # "tpu" or "gpu"
    interpreted: bool
    gradient: bool  # whether the backward pass was compared too
    call: dict[str, Any]  # the fields of the probe
    blocks: str  # a hash of the block sizes
    error: float | None = None  # the largest relative RMS error, if it is finite
    failure: str | None = None  # None if it passed
    seconds: float = 0  # that the check took, compiling included

    @property
    def key(self) -> str:
        """A hash of what was checked."""
        return files.digest(asdict(replace(self, error=None, failure=None, seconds=0)), 16)


def folder() -> Path:
    """Returns the folder of this device's verdicts."""
    return files.cache_folder() / "kernels" / files.digest([target_kind(), _software()], 16)


def find(check: Verdict) -> Verdict | None:
    """Returns the stored verdict of this check, if there is one.

    A kernel that ended a process fails every class of call that it has not passed. Otherwise each
    class would cost the user another run.
    """
    if stored := _read(folder() / f"{check.key}.json"):
        return stored
    for fatal in _abandoned().values():
        same = replace(fatal, call=check.call, gradient=check.gradient).key == check.key
        if same and check.gradient >= fatal.gradient:
            return replace(check, failure=KILLED)
    return None


def stored() -> list[Verdict]:
    """Returns all of this device's verdicts, with those that ended a process last."""
    finished = filter(None, map(_read, sorted(folder().glob("*.json"))))
    return [*finished, *_abandoned().values()]


def store(verdict: Verdict) -> None:
    with contextlib.suppress(KvlabError):
        files.write_versioned(folder() / f"{verdict.key}.json", asdict(verdict), FORMAT_VERSION)


def clear() -> None:
    """Deletes this device's verdicts, and leaves the checks that other processes are running."""
    for path in (*folder().glob("*.json"), *_abandoned()):
        with files.writing(path):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def running(check: Verdict) -> Iterator[None]:
    """Keeps a locked file while the check runs. Only the process's death leaves it unlocked."""
    import fcntl

    path = folder() / f"{uuid.uuid4().hex}.started"
    unnamed = path.with_suffix(".partial")  # so that no process sees it before it is locked
    with _deleting_if_stopped(path), contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(unnamed.open("wb", buffering=0))
            stack.callback(unnamed.unlink, missing_ok=True)
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            fatal = {"format_version": FORMAT_VERSION, **asdict(check), "failure": KILLED}
            file.write(json.dumps(fatal).encode())
            unnamed.replace(path)
        yield


@contextlib.contextmanager
def _deleting_if_stopped(path: Path) -> Iterator[None]:
    """Deletes the file before SIGTERM or SIGHUP ends the process, so that no kernel is blamed."""

    def stop(number: int, frame: Any) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    numbers = (signal.SIGTERM, signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [x for x in numbers if is_main and signal.getsignal(x) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _abandoned() -> dict[Path, Verdict]:
    """Returns the checks whose processes died."""
    found = {}
    for path in sorted(folder().glob("*.started")):
        import fcntl

        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if verdict := _read(path):  # by name, as a check that just ended has deleted it
                found[path] = verdict
    return found


def _read(path: Path) -> Verdict | None:
    try:
        return Verdict(**files.read_versioned(path, FORMAT_VERSION))
    except (KvlabError, TypeError):
        return None


@functools.cache
def _software() -> list[str]:
    source = b"".join(x.read_bytes() for x in sorted(Path(__file__).parent.rglob("*.py")))
    found = [hashlib.sha256(source).hexdigest(), jax.local_devices()[0].client.platform_version]
    for name in _COMPILERS:
        found += [x.version for x in importlib.metadata.distributions(name=name)]
    return found
