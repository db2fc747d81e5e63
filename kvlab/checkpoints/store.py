"""Numbered Orbax checkpoints: named arrays, and a JSON description with a format version."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from kvlab.errors import KvlabError, check_version
from kvlab.model.weights import Tree, named_arrays, with_arrays

FORMAT_VERSION = 1


class Checkpoints:
    """The `checkpoints` folder of a run. A step's folder appears only once it is whole."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder.absolute() / "checkpoints"

    def steps(self) -> list[int]:
        names = (path.name for path in self.folder.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def write(self, step: int, description: Mapping[str, Any], keep: int, **trees: Any) -> None:
        from orbax.checkpoint import v1 as orbax

        latest = orbax.training.preservation_policies.LatestN(keep)
        try:
            with orbax.training.Checkpointer(
                self.folder, preservation_policy=latest, cleanup_tmp_directories=True
            ) as checkpointer:
                checkpointer.save_checkpointables(
                    step,
                    {name: named_arrays(tree) for name, tree in trees.items()},
                    custom_metadata={"format_version": FORMAT_VERSION, **description},
                )
        except (OSError, ValueError) as error:
            raise KvlabError(
                f"Cannot save step {step} in {self.folder}: {error}. Earlier checkpoints are "
                "untouched. Check the folder's permissions and free space."
            ) from error

    def description(self, step: int) -> dict[str, Any]:
        with self._reading(step) as (orbax, path):
            description = dict(orbax.checkpointables_metadata(path).custom_metadata)
        check_version(description.pop("format_version", None), FORMAT_VERSION, str(path))
        return description

    def read(self, step: int, name: str, like: Tree) -> Tree:
        """Fills a tree of shapes. Its dtypes win over the stored ones."""
        wanted = named_arrays(like)
        device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        with self._reading(step) as (orbax, path):
            stored = orbax.metadata(path, checkpointable_name=name).metadata
        for key in sorted(wanted.keys() | stored.keys()):
            found, needed = (tuple(x[key].shape) if key in x else None for x in (stored, wanted))
            if found != needed:
                raise KvlabError(
                    f"{path} does not fit the code that reads it: {key} has shape {found} there "
                    f"and {needed} here. If a variant of your own has changed, restore its code."
                )
        targets = {
            key: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device)
            for key, x in wanted.items()
        }
        with self._reading(step) as (orbax, path):
            return with_arrays(like, orbax.load(path, targets, checkpointable_name=name))

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[tuple[Any, Path]]:
        from orbax.checkpoint import v1 as orbax

        path = self.folder / str(step)
        try:
            yield orbax, path
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise KvlabError(
                f"Cannot read the checkpoint {path} ({type(error).__name__}: {error!s:.200}). "
                "Restore it from a copy, or move it away to use the one before."
            ) from error
