"""Distinguishes a damaged checkpoint from an unreachable one, consistently on all hosts."""

import contextlib
import functools
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.parallel import hosts

# TensorStore raises ValueError for everything, and starts the message with a gRPC status.
_NO_ACCESS = re.compile(
    "ABORTED|CANCELLED|DEADLINE_EXCEEDED|INTERNAL|PERMISSION_DENIED|RESOURCE_EXHAUSTED"
    "|UNAUTHENTICATED|UNAVAILABLE|UNKNOWN"
)
_Result = TypeVar("_Result")


class DamagedCheckpoint(KvlabError):
    """Raised when a checkpoint is accessible, but has missing or corrupt files."""


def damaged(path: Path, cause: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"Cannot read the checkpoint {path}, which is damaged ({cause}). Restore it from a copy "
        "if you need it."
    )


def diagnosed(path: Path, read: Callable[[], _Result]) -> _Result:
    """Calls `read`. A failure counts as damage only if it repeats while every file opens."""
    _silence_abandoned_reads()
    # All hosts try again if one fails, because Orbax numbers its barriers by counting its calls.
    with contextlib.suppress(DamagedCheckpoint):
        return _attempt(path, read)
    return _attempt(path, read)


def _attempt(path: Path, read: Callable[[], _Result]) -> _Result:
    with agreeing():
        try:
            return read()
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            failure = _root_cause(error)
        if denial := failure if _is_access_error(failure) else _error_on_opening(path):
            raise KvlabError(
                f"Cannot reach the checkpoint {path} ({_summary(denial)}). It is unchanged. "
                "Check the permissions and the connection, and run again."
            ) from denial
        raise damaged(path, _summary(failure)) from failure


@contextlib.contextmanager
def agreeing() -> Iterator[None]:
    """Raises any host's error on all hosts, as damage only if every failed host found damage."""
    failure = None
    try:
        yield
    except KvlabError as error:
        failure = error
    report = f"{type(failure).__name__} {failure}" if failure else ""
    reports = [x.split(" ", 1) for x in hosts.gather(report) if x]
    others = [message for kind, message in reports if kind != DamagedCheckpoint.__name__]
    if others and (failure is None or isinstance(failure, DamagedCheckpoint)):
        raise KvlabError(others[0])
    if reports:
        raise failure or DamagedCheckpoint(reports[0][1])


def _error_on_opening(folder: Path) -> BaseException | None:
    """Opens every file in the folder, and returns the first error, if any.

    Orbax reports a file without read permission as missing, which would look like damage.
    """
    try:
        pending = files.entries(folder)
        while pending:
            if (path := pending.pop()).is_dir():
                pending += files.entries(path)
            else:
                with path.open("rb") as file:
                    file.read(1)
    except Exception as error:  # a bucket's client raises many kinds
        return _root_cause(error)
    return None


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _is_access_error(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    from_client = type(error).__module__.startswith(("aiohttp", "gcsfs", "google", "requests"))
    return from_client or bool(_NO_ACCESS.match(str(error)))


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


@functools.cache
def _silence_abandoned_reads() -> None:
    """Suppresses the tracebacks of reads that Orbax abandons.

    When one read fails, Orbax closes its event loop, and every pending read prints one.
    """
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        places = [x.filename for x in traceback.extract_tb(unraisable.exc_traceback)]
        from_orbax = any("orbax" in Path(place).parts for place in places)
        if not (from_orbax or str(unraisable.exc_value) == "Event loop is closed"):
            report(unraisable)

    def is_another_task(record: logging.LogRecord) -> bool:
        return not re.search("orbax|OCDBT|tensorstore", f"{record.getMessage()} {record.exc_info}")

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(is_another_task)
