"""A run's numbered checkpoints: saving them, and finding the newest that is intact."""

import contextlib
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from kvlab.checkpoints.checkpoint import (
    COMMIT_MARKER,
    Checkpoint,
    DamagedCheckpoint,
    with_checksums,
)
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.model.weights import named_arrays
from kvlab.parallel import hosts

FOLDER = "checkpoints"
_Result = TypeVar("_Result")


def check_location(path: Path) -> None:
    """Refuses a path with square brackets, where Orbax can save but then not read back."""
    if found := re.search(r"\[[^/]+\]", str(path if files.is_remote(path) else path.absolute())):
        raise KvlabError(
            f"Cannot keep checkpoints in {path}, because its full path has {found[0]} in square "
            "brackets. Choose a folder without them."
        )


class Checkpoints:
    """The `checkpoints` folder of a run. It lists only steps whose save has completed."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = (run_folder if files.is_remote(run_folder) else run_folder.resolve()) / FOLDER

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / str(step))

    def steps(self) -> list[int]:
        with files.reading(self.folder):
            paths = [x for x in files.entries(self.folder) if x.name.isdecimal()]
            return sorted(int(x.name) for x in paths if not _is_unfinished(x))

    def holds_only_leftovers(self) -> bool:
        """Returns whether the folder holds nothing but the remains of interrupted saves."""
        with files.reading(self.folder):
            return self.folder.is_dir() and all(map(_is_leftover, files.entries(self.folder)))

    @contextlib.contextmanager
    def writer(self, keep: int, also: int | None = None) -> Iterator[Callable[..., None]]:
        """Yields `save(step, description, **trees)`, which saves asynchronously.

        Leaving the context waits for the last save. An old checkpoint is deleted only after a newer
        one is complete. The newest `keep` stay, and so does step `also`.
        """
        from orbax.checkpoint import v1 as orbax

        def save(step: int, description: Mapping[str, Any], **trees: Any) -> None:
            arrays = {name: named_arrays(tree) for name, tree in trees.items()}
            metadata = with_checksums(description, arrays)
            with self._writing():
                checkpointer.wait()
                checkpointer.save_checkpointables_async(
                    step, arrays, force=True, custom_metadata=metadata
                )

        check_location(self.folder)
        hosts.require_joined()
        with hosts.together(), self._writing():
            if hosts.is_first():
                self._clear_unfinished()
        policies = orbax.training.preservation_policies
        kept = policies.AnyPreservationPolicy(
            [policies.LatestN(keep), policies.CustomSteps([] if also is None else [also])]
        )
        with self._writing():
            checkpointer = orbax.training.Checkpointer(self.folder, preservation_policy=kept)
        try:
            yield save
        finally:
            with self._writing():
                checkpointer.close()

    def read_last(self, read: Callable[[int], _Result]) -> _Result:
        """Returns `read(step)` for the last step. If that is damaged, the error names an older."""
        steps = self.steps()
        with files.reading(self.folder):
            saved = [x for x in files.entries(self.folder) if x.name.isdecimal()]
            last = max(int(x.name) for x in saved if not _is_leftover(x))
        try:
            if last not in steps:
                raise self.at(last).damaged(f"{COMMIT_MARKER} is missing")
            return read(last)
        except DamagedCheckpoint as error:
            if not (older := [step for step in steps if step < last]):
                raise
            raise DamagedCheckpoint(
                f"{error} Or run its training command again, or give {self.at(older[-1]).path} "
                f"to use the weights of step {older[-1]}."
            ) from error

    def read_newest(self, read: Callable[[int], _Result]) -> _Result:
        """Returns `read(step)` for the newest intact step, from which training can go on."""
        *older, step = self.steps()
        while True:
            try:
                return read(step)
            except DamagedCheckpoint as error:
                if not older:
                    raise
                step = older.pop()
                logging.getLogger("kvlab").warning("%s Falling back to step %d.", error, step)

    def set_aside_after(self, step: int) -> None:
        """Renames the checkpoints after `step`, which are damaged and will be saved again."""
        for later in (x for x in self.steps() if x > step):
            with self._writing():
                _set_aside(self.folder / str(later))

    def branch_off_after(self, step: int, name: str) -> None:
        """Renames the checkpoints after `step` to NAME-STEP, so that the run goes on from there."""
        for later in (x for x in self.steps() if x > step):
            with self._writing():
                (self.folder / str(later)).rename(self.folder / f"{name}-{later}")

    def _clear_unfinished(self) -> None:
        """Deletes interrupted saves, and renames complete ones that lack their commit marker.

        Orbax's own clean-up would delete both kinds.
        """
        for path in filter(_is_unfinished, files.entries(self.folder)):
            if not _is_leftover(path):
                _set_aside(path)
            elif files.is_remote(path):
                path.rmtree()  # type: ignore[attr-defined]
            else:
                shutil.rmtree(path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, OSError | ValueError) or files.is_remote(self.folder)):
                raise
            raise KvlabError(
                f"Cannot save a checkpoint in {self.folder}: {error!s:.300}. Earlier ones are "
                "untouched. Check the folder's permissions and free space, and run again."
            ) from error


def _is_unfinished(path: Path) -> bool:
    """Returns whether a save was never committed.

    Orbax commits by renaming the folder or, in a bucket, by writing a marker file into it.
    """
    if files.is_remote(path):
        return path.name.isdecimal() and COMMIT_MARKER not in (x.name for x in files.entries(path))
    return ".orbax-checkpoint-tmp" in path.name


def _is_leftover(path: Path) -> bool:
    """Returns whether a save was interrupted, as opposed to complete but missing its marker."""
    return _is_unfinished(path) and not (
        files.is_remote(path) and Checkpoint(path).was_fully_written()
    )


def _set_aside(path: Path) -> None:
    kept = path.parent / f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"
    path.rename(kept)
    logging.getLogger("kvlab").warning("The damaged checkpoint %s is kept as %s.", path.name, kept)
