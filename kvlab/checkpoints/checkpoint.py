"""Reads and verifies one Orbax checkpoint: named arrays, and a JSON description of them."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from kvlab import files, hosts
from kvlab.errors import KvlabError, check_version
from kvlab.model.weights import Tree, checksums, named_arrays, ordered_checksums, with_arrays
from kvlab.sharding import weight_shardings

# Version 2 has a checksum of the description, and array checksums that depend on position.
FORMAT_VERSION = 2
METADATA, COMMIT_MARKER = "_CHECKPOINT_METADATA", "commit_success.txt"  # Orbax's names
_CAST_BYTES_PER_DEVICE = 512 << 20
# TensorStore raises ValueError for everything, and starts the message with a gRPC status.
_NO_ACCESS = re.compile(
    "ABORTED|CANCELLED|DEADLINE_EXCEEDED|INTERNAL|PERMISSION_DENIED|RESOURCE_EXHAUSTED"
    "|UNAUTHENTICATED|UNAVAILABLE|UNKNOWN"
)
_Result = TypeVar("_Result")


class DamagedCheckpoint(KvlabError):
    """Its files can be reached, and some are missing or hold the wrong bytes."""


def with_checksums(
    description: Mapping[str, Any], trees: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Returns the metadata to store beside these named arrays."""
    sums = {name: ordered_checksums(arrays) for name, arrays in trees.items()}
    stored = {"format_version": FORMAT_VERSION, "checksums": sums, **description}
    return stored | {"description_checksum": _checksum_of(stored)}


def _checksum_of(description: Mapping[str, Any]) -> str:
    return files.digest(json.dumps(json.loads(json.dumps(description)), sort_keys=True), 16)


class Checkpoint:
    """One step's folder, inside a run or not. All hosts read it together, and fail together."""

    def __init__(self, path: Path) -> None:
        self.path = path if files.is_remote(path) else path.resolve()

    def exists(self) -> bool:
        """Whether the folder is a checkpoint, intact or damaged."""
        marks = (METADATA, COMMIT_MARKER, "weights/_METADATA")
        return any(files.is_file(self.path / name) for name in marks)

    def was_fully_written(self) -> bool:
        """False only if the save is known to have stopped early."""
        try:
            return bool(self._metadata()["commit_timestamp_nsecs"])
        except FileNotFoundError:
            return False
        except (ValueError, KeyError, TypeError):
            return True

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        with _agreeing():
            stored = self._diagnosed(lambda: dict(self._metadata()["custom_metadata"]))
            version = stored.get("format_version")
            checksum = stored.pop("description_checksum", None)
            if type(version) is not int or version < 1:
                raise self._damaged(f"{METADATA} has no format version")
            check_version(version, FORMAT_VERSION, str(self.path))
            if (version > 1 or checksum) and checksum != _checksum_of(stored):
                raise self._damaged(f"{METADATA} has changed")
        return stored

    def read(self, name: str, like: Tree, mesh: Any = None, on_host: Collection[str] = ()) -> Tree:
        """Fills a tree of shapes, already sharded. Its dtypes win over the stored ones.

        The arrays named in `on_host` come as NumPy's.
        """
        wanted, arrays = named_arrays(like), {}
        stored, shardings = self._stored_shapes(name, wanted), weight_shardings(wanted, mesh)
        for group in _groups(stored, wanted, mesh.size if mesh else 1):
            targets = {
                key: np.empty(stored[key].shape, stored[key].dtype)
                if key in on_host
                else jax.ShapeDtypeStruct(
                    stored[key].shape, stored[key].dtype, sharding=shardings[key]
                )
                for key in group
            }
            exact = self._load_verified(name, targets)
            for key in group:
                arrays[key] = exact.pop(key).astype(wanted[key].dtype, copy=False)
            jax.block_until_ready(arrays)
        return with_arrays(like, arrays)

    def _metadata(self) -> dict[str, Any]:
        """Orbax's own reader returns None for any failure, which hides the cause."""
        return json.loads((self.path / METADATA).read_bytes())

    def _stored_shapes(self, name: str, wanted: Mapping[str, Any]) -> dict[str, Any]:
        from etils import epath
        from orbax.checkpoint import PyTreeCheckpointHandler

        # The handler raises what went wrong, where `orbax.metadata` would return None.
        handler, folder = PyTreeCheckpointHandler(use_zarr3=True), epath.Path(self.path / name)
        recorded = self.description.get("checksums", {}).get(name, {})
        with _agreeing():
            stored = self._diagnosed(lambda: dict(handler.metadata(folder).tree))
            if stored.keys() != recorded.keys() or not all(
                hasattr(x, "shape") for x in stored.values()
            ):
                raise self._damaged(f"{name} does not list the arrays that were saved")
        for key in sorted(wanted.keys() | stored.keys()):
            found, needed = (tuple(x[key].shape) if key in x else None for x in (stored, wanted))
            if found != needed:
                raise KvlabError(
                    f"{self.path} does not fit the code that reads it: {key} has shape {found} "
                    f"there and {needed} here. If a variant of your own has changed, restore its "
                    "code."
                )
        return stored

    def _load_verified(self, name: str, targets: dict[str, Any]) -> dict[str, Any]:
        from orbax.checkpoint import v1 as orbax

        context = orbax.Context()
        context.pytree.loading.partial_load = True
        if jax.process_count() > 1:  # at Orbax's barriers, the others would wait for a failed host
            context.multiprocessing.primary_host = jax.process_index()
            context.multiprocessing.active_processes = {jax.process_index()}
        with _agreeing(), context:
            arrays = self._diagnosed(
                lambda: orbax.load(self.path, targets, checkpointable_name=name)
            )
        # Orbax does not notice a changed byte inside an array.
        summed = checksums if self.description["format_version"] == 1 else ordered_checksums
        found, expected = summed(arrays), self.description["checksums"][name]
        with _agreeing():
            if changed := [key for key in found if found[key] != expected[key]]:
                raise self._damaged(f"{changed[0]} has changed")
        return arrays

    def _diagnosed(self, read: Callable[[], _Result]) -> _Result:
        """A failure counts as damage only if it repeats while every file can be opened."""
        for _ in range(2):
            try:
                return read()
            except (MemoryError, jax.errors.JaxRuntimeError):
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds
                failure = _root_cause(error)
            if denial := failure if _is_access_error(failure) else self._unreachable_file():
                raise KvlabError(
                    f"Cannot reach the checkpoint {self.path} ({_summary(denial)}). It is "
                    "unchanged. Check the permissions and the connection, and run again."
                ) from denial
        raise self._damaged(_summary(failure)) from failure

    def _unreachable_file(self) -> BaseException | None:
        """Orbax takes a file that it may not see for one that is missing, so each is opened."""
        pending = [self.path]
        try:
            while pending:
                if (path := pending.pop()) == self.path or path.is_dir():
                    pending += files.entries(path)
                else:
                    with path.open("rb") as file:
                        file.read(1)
        except Exception as error:  # a bucket's client raises many kinds
            return _root_cause(error)
        return None

    def _damaged(self, cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(
            f"Cannot read the checkpoint {self.path}, which is damaged ({cause}). Restore it from "
            "a copy if you need it."
        )


def _groups(stored: Mapping[str, Any], wanted: Mapping[str, Any], devices: int) -> list[list[str]]:
    """Splits the arrays into groups to load at once.

    Arrays are verified in their stored dtype, in which the whole model may not fit. So those that
    are cast afterwards come a few at a time, and the largest first, while memory is still free.
    """
    cast = {key for key in wanted if stored[key].dtype != wanted[key].dtype}
    groups: list[list[str]] = []
    free = 0
    for key in sorted(cast, key=lambda key: (-wanted[key].size, key)):
        size = wanted[key].size * stored[key].dtype.itemsize
        if size > free:
            groups.append([])
            free = _CAST_BYTES_PER_DEVICE * devices
        groups[-1].append(key)
        free -= size
    return list(filter(None, [*groups, sorted(wanted.keys() - cast)]))


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _is_access_error(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    from_client = type(error).__module__.startswith(("aiohttp", "gcsfs", "google", "requests"))
    return from_client or bool(_NO_ACCESS.match(str(error)))


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


@contextlib.contextmanager
def _agreeing() -> Iterator[None]:
    """Raises any host's error on all. It is damage only if every host that failed says so."""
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
