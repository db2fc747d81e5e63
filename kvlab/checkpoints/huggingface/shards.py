"""Reads a model's safetensors files one tensor at a time, and writes them one shard at a time."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import safetensors.numpy

from kvlab.errors import KvlabError
from kvlab.io.files import read_json, write_text

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 2 << 30


class Stored(NamedTuple):
    """The file, name, shape and dtype of one tensor, whose data is read on demand."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        # Reopening the file each time releases the memory-mapped pages that were already read.
        with _opened(self.file) as file:
            return file.get_tensor(self.name)


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    files = read_json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, files.values()))) if isinstance(files, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise KvlabError(f"{folder / INDEX} must list files in its own folder. Download it again.")
    return names


def list_tensors(folder: Path) -> list[Stored]:
    tensors = []
    for path in (folder / name for name in shard_names(folder)):
        if not path.is_file():
            raise KvlabError(
                f"{path} is missing. Download the model again, or if its weights are .bin files, "
                "save them as safetensors: kvlab never reads pickled ones."
            )
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                tensors.append(Stored(path, name, tuple(view.get_shape()), view.get_dtype()))
    return tensors


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes tensors into shards of about 2 GiB, with an index if there is more than one."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    written = held = 0

    def flush() -> None:
        try:
            safetensors.numpy.save_file(pending, folder / str(len(shards)), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise KvlabError(f"Cannot write the weights ({error}). Check the disk.") from error
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > _SHARD_BYTES:
            flush()
            held = 0
        pending[name], held, written = tensor, held + tensor.nbytes, written + tensor.nbytes
    flush()
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files):
        (folder / str(number)).chmod(folder.parent.stat().st_mode & 0o666)  # not safetensors' 600
        (folder / str(number)).rename(folder / (file if len(files) > 1 else SINGLE))
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": written}, "weight_map": places}
        write_text(folder / INDEX, json.dumps(index, indent=2))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise KvlabError(f"{path} is truncated or damaged ({error}). Download it again.") from error
