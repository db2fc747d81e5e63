"""Reads and writes safetensors files with a checksum in the header, on a disk or in a bucket."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # also registers bfloat16 with NumPy
import numpy as np
import safetensors.numpy

from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.parallel import hosts

Arrays = dict[str, np.ndarray]
_CHECKSUM = "sha256"


class DamagedArrays(KvlabError):
    """An array file is missing, truncated or corrupt, as opposed to unreachable or forbidden."""


def write_arrays(
    path: Path, arrays: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes arrays and metadata atomically, with a checksum of both."""
    tensors, header = {name: np.array(x, order="C") for name, x in arrays.items()}, metadata or {}
    header = {**header, _CHECKSUM: _checksum(tensors, header)}
    files.write_bytes(path, safetensors.numpy.save(tensors, header))


def read_arrays(path: Path, remedy: str) -> tuple[Arrays, dict[str, str]]:
    """Returns the arrays and the metadata. Refuses NaN, infinity and a wrong checksum.

    Files from the first release have no checksum.
    """
    with files.reading(path):
        if not path.is_file():
            raise DamagedArrays(f"Found no file at {path}. {remedy}")
        local = files.local_copy(path)
        local.open("rb").close()  # safetensors reports a forbidden file as a missing one
        try:
            with safetensors.safe_open(local, "numpy") as file:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata = dict(file.metadata() or {})
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:
            raise DamagedArrays(f"{path} is damaged ({error}). {remedy}") from error
    stored = metadata.pop(_CHECKSUM, None)
    if name := first_not_finite(arrays):
        raise DamagedArrays(f"{path} is damaged: {name!r} holds NaN or infinity. {remedy}")
    if stored and stored != _checksum(arrays, metadata):
        raise DamagedArrays(f"{path} is damaged: its content has changed. {remedy}")
    return arrays, metadata


def first_not_finite(arrays: Mapping[str, Any]) -> str | None:
    """Returns the name of an array that holds NaN or infinity, if there is one."""
    floats = (name for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating))
    return next((name for name in floats if not np.isfinite(np.asarray(arrays[name])).all()), None)


def _checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    contents = [
        (name, x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).hexdigest())
        for name, x in sorted(arrays.items())
    ]
    return files.digest([contents, sorted(metadata.items())], 64)


def store_once(path: Path, compute: Callable[[], Arrays]) -> Path:
    """Saves the result of a slow stage, unless `path` holds it intact. Returns a local copy's path.

    An interrupted run thus resumes after the stage. Every host computes, and the first writes.
    """
    if "" in hosts.gather("stored" * _is_intact(path)):
        arrays = compute()
        with hosts.together():
            if hosts.is_first():
                write_arrays(path, arrays)
    return files.local_copy(path)


def read_part(path: Path, part: slice = slice(None)) -> Arrays:
    """Reads this part of each array's first axis, from a file that `store_once` has checked."""
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_slice(name)[part] for name in file.keys()}  # noqa: SIM118


def _is_intact(path: Path) -> bool:
    if not files.is_file(path):
        return False
    try:
        read_arrays(path, "It is computed again.")
    except DamagedArrays as error:
        logging.getLogger("kvlab").warning("%s", error)
        return False
    return True
