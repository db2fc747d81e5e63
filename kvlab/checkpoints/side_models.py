"""A small model that serves a large one, stored as NAME.json and NAME.safetensors."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from kvlab import files
from kvlab.errors import KvlabError
from kvlab.model.weights import Tree, named_arrays, with_arrays


def write_side_model(
    folder: Path, name: str, record: dict[str, Any], model: Any, version: int
) -> None:
    arrays = {key: np.ascontiguousarray(x) for key, x in named_arrays(model).items()}
    files.write_bytes(folder / f"{name}.safetensors", safetensors.numpy.save(arrays))
    files.write_versioned(folder / f"{name}.json", record, version)


def read_record(folder: str | Path, name: str, newest: int, command: str) -> dict[str, Any]:
    if not (path := Path(folder, f"{name}.json").expanduser()).is_file():
        raise KvlabError(f"Found no {path.name} in {folder}. Make one with kvlab {command}.")
    return files.read_versioned(path, newest)


def read_weights(folder: str | Path, name: str, like: Tree) -> Tree:
    path = Path(folder, f"{name}.safetensors").expanduser()
    try:
        arrays = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise KvlabError(f"{path} is damaged ({error}). Train it again.") from error
    if {n: x.shape for n, x in arrays.items()} != {
        n: x.shape for n, x in named_arrays(like).items()
    }:
        raise KvlabError(f"{path} does not belong to the {name}.json beside it. Train it again.")
    return with_arrays(like, {key: jnp.asarray(x) for key, x in arrays.items()})
