"""`load` and `save`."""

from pathlib import Path
from typing import Any

import jax

from kvlab.checkpoints.store import Checkpoints
from kvlab.configs import io
from kvlab.data.tokenizers import tokenizer_from_dict
from kvlab.errors import KvlabError
from kvlab.files import is_vacant
from kvlab.model.decoder import Decoder, abstract_model, for_inference


def save(model: Decoder, path: str | Path) -> None:
    """Writes the weights, config and tokenizer to a new or empty folder."""
    path = Path(path).expanduser()
    if not is_vacant(path):
        raise KvlabError(f"{path} exists and is not empty. Choose another folder, or delete it.")
    Checkpoints(path).write(0, describe(model), keep=1, weights=model)


def load(source: str | Path, dtype: str | None = None) -> Decoder:
    """Reads the newest checkpoint of a run folder, or the one that the path names.

    Args:
        source: A folder that `fit` or `save` wrote.
        dtype: "float32" or "bfloat16". By default float32 on a CPU, and bfloat16 elsewhere.
    """
    path = Path(source).expanduser()
    if path.name.isdecimal() and path.parent.name == "checkpoints" and path.is_dir():
        checkpoints, step = Checkpoints(path.parent.parent), int(path.name)
    elif steps := (checkpoints := Checkpoints(path)).steps():
        step = steps[-1]
    else:
        inside = sorted(path.glob("*/checkpoints")) or sorted(path.glob("*/*/checkpoints"))
        remedy = f"Did you mean {inside[0].parent}?" if inside else "Give a run's --out folder."
        raise KvlabError(f"Found no checkpoint in {path}. {remedy}")
    description = checkpoints.description(step)
    config = io.from_dict(description["config"] | {"dtype": dtype or "auto"}, str(path))
    tokenizer = description["tokenizer"] and tokenizer_from_dict(description["tokenizer"])
    return checkpoints.read(
        step, "weights", jax.eval_shape(for_inference, abstract_model(config, tokenizer))
    )


def describe(model: Decoder) -> dict[str, Any]:
    """All that rebuilds a model but its weights."""
    tokenizer = model.tokenizer and model.tokenizer.to_dict()
    return {"config": io.to_dict(model.config), "tokenizer": tokenizer}
