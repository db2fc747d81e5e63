"""Numbered Orbax checkpoints: named arrays, and a JSON description with a format version."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from kvlab import hosts
from kvlab.errors import KvlabError, check_version
from kvlab.files import is_remote
from kvlab.model.weights import Tree, checksums, named_arrays, with_arrays
from kvlab.sharding import weight_shardings

FORMAT_VERSION = 1
_Result = TypeVar("_Result")


class DamagedCheckpoint(KvlabError):
    pass


class Checkpoints:
    """The `checkpoints` folder of a run. A step counts only once it is whole."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = (
            run_folder if is_remote(run_folder) else run_folder.absolute()
        ) / "checkpoints"

    def steps(self) -> list[int]:
        paths = [path for path in self.folder.glob("*") if path.name.isdecimal()]
        if is_remote(self.folder):  # a bucket cannot rename a folder, so Orbax marks it
            paths = [path for path in paths if (path / "commit_success.txt").exists()]
        return sorted(int(path.name) for path in paths)

    @contextlib.contextmanager
    def writer(self, keep: int) -> Iterator[Callable[..., None]]:
        """Yields `save(step, description, **trees)`, which goes on in the background.

        Leaving waits for the last save. An old checkpoint goes only once a newer one is whole.
        """
        from orbax.checkpoint import v1 as orbax

        def save(step: int, description: Mapping[str, Any], **trees: Any) -> None:
            arrays = {name: named_arrays(tree) for name, tree in trees.items()}
            sums = {name: checksums(tree) for name, tree in arrays.items()}
            stored = {"format_version": FORMAT_VERSION, "checksums": sums, **description}
            with self._writing():
                checkpointer.wait()
                checkpointer.save_checkpointables_async(
                    step, arrays, force=True, custom_metadata=stored
                )

        latest = orbax.training.preservation_policies.LatestN(keep)
        with self._writing():
            checkpointer = orbax.training.Checkpointer(
                self.folder, preservation_policy=latest, cleanup_tmp_directories=True
            )
        try:
            yield save
        finally:
            with self._writing():
                checkpointer.close()

    def read_newest(self, read: Callable[[int], _Result]) -> _Result:
        """Calls `read` with the newest step, and with the one before while that is damaged."""
        *older, step = self.steps()
        while True:
            try:
                with hosts.together(DamagedCheckpoint):
                    return read(step)
            except DamagedCheckpoint as error:
                if not older:
                    raise
                step = older.pop()
                logging.getLogger("kvlab").warning("%s Falling back to step %d.", error, step)

    def set_aside_after(self, step: int) -> None:
        """Renames damaged checkpoints, whose steps are about to be saved again."""
        for later in (x for x in self.steps() if x > step):
            (self.folder / str(later)).rename(
                self.folder / f"damaged-{later}-{uuid.uuid4().hex[:6]}"
            )

    def description(self, step: int) -> dict[str, Any]:
        with self._reading(step) as (orbax, path):
            description = dict(orbax.checkpointables_metadata(path).custom_metadata)
        check_version(description.pop("format_version", None), FORMAT_VERSION, str(path))
        return description

    def read(
        self, step: int, name: str, like: Tree, mesh: Any = None, on_host: Collection[str] = ()
    ) -> Tree:
        """Fills a tree of shapes, already sharded. Its dtypes win over the stored ones.

        The arrays named in `on_host` come as NumPy's.
        """
        wanted = named_arrays(like)
        with self._reading(step) as (orbax, path):
            stored = orbax.metadata(path, checkpointable_name=name).metadata
        for key in sorted(wanted.keys() | stored.keys()):
            found, needed = (tuple(x[key].shape) if key in x else None for x in (stored, wanted))
            if found != needed:
                raise KvlabError(
                    f"{path} does not fit the code that reads it: {key} has shape {found} there "
                    f"and {needed} here. If a variant of your own has changed, restore its code."
                )
        targets: dict[str, Any] = {
            key: jax.ShapeDtypeStruct(wanted[key].shape, wanted[key].dtype, sharding=sharding)
            for key, sharding in weight_shardings(wanted, mesh).items()
        }
        targets |= {key: np.empty(wanted[key].shape, wanted[key].dtype) for key in on_host}
        with hosts.together(DamagedCheckpoint), self._reading(step) as (orbax, path):
            arrays = orbax.load(path, targets, checkpointable_name=name)
        # Orbax does not notice a changed byte inside an array.
        expected = self.description(step)["checksums"][name]
        exact = {key: x for key, x in arrays.items() if x.dtype == stored[key].dtype}
        if changed := [key for key, total in checksums(exact).items() if total != expected[key]]:
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {changed[0]} has changed.")
        return with_arrays(like, arrays)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[tuple[Any, Path]]:
        from orbax.checkpoint import v1 as orbax

        path, alone = self.folder / str(step), orbax.Context()
        if jax.process_count() > 1:  # at Orbax's barriers, the others would wait for a failed host
            alone.multiprocessing.primary_host = jax.process_index()
            alone.multiprocessing.active_processes = {jax.process_index()}
        try:
            with alone:
                yield orbax, path
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise DamagedCheckpoint(
                f"Cannot read the checkpoint {path} ({type(error).__name__}: {error!s:.200}). "
                "Restore it from a copy if you need it."
            ) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise KvlabError(
                f"Cannot save a checkpoint in {self.folder}: {error!s:.300}. Earlier ones are "
                "untouched. Check the folder's permissions and free space, and run again."
            ) from error
