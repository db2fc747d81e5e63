"""Stores a small auxiliary model, such as a predictor, as NAME.json and NAME.safetensors."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp

from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.io.array_files import read_arrays, write_arrays
from kvlab.model.weights import Tree, named_arrays, with_arrays


def write_side_model(
    folder: Path, name: str, record: dict[str, Any], model: Any, version: int
) -> None:
    write_arrays(folder / f"{name}.safetensors", named_arrays(model))
    files.write_versioned(folder / f"{name}.json", record, version)


def read_record(folder: str | Path, name: str, newest: int, command: str) -> dict[str, Any]:
    """Returns the content of NAME.json. If it is missing, the error suggests running `command`."""
    if not files.is_file(path := files.as_path(folder) / f"{name}.json"):
        raise KvlabError(f"Found no {path.name} in {folder}. Make one with kvlab {command}.")
    return files.read_versioned(path, newest)


def read_weights(folder: str | Path, name: str, like: Tree) -> Tree:
    """Returns `like` filled with the arrays of NAME.safetensors, whose shapes must match."""
    path = files.as_path(folder) / f"{name}.safetensors"
    arrays, _ = read_arrays(path, "Train it again.")
    if {n: x.shape for n, x in arrays.items()} != {
        n: x.shape for n, x in named_arrays(like).items()
    }:
        raise KvlabError(f"{path} does not belong to the {name}.json beside it. Train it again.")
    return with_arrays(like, {key: jnp.asarray(x) for key, x in arrays.items()})
