"""`load`, `save` and `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from kvlab import display, hosts
from kvlab.checkpoints.huggingface import reader, writer
from kvlab.checkpoints.store import Checkpoints
from kvlab.configs import io
from kvlab.data.hub import is_hub_name
from kvlab.data.tokenizers import load_tokenizer, tokenizer_from_dict
from kvlab.errors import KvlabError
from kvlab.files import as_path, check_vacant, is_remote
from kvlab.model.decoder import Decoder, abstract_model, for_inference
from kvlab.model.memory import require_room_for_weights
from kvlab.model.offloading import NO_MESH, expert_names, move_experts_to_host
from kvlab.model.parallel import mesh_for
from kvlab.sharding import MeshLike, mesh_of, weight_shardings


@dataclass(frozen=True)
class Export(display.Shown):
    family: str  # the `model_type` of transformers
    out: Path


def load(
    source: str | Path,
    dtype: str | None = None,
    *,
    tokenizer: str | Path | None = None,
    mesh: MeshLike | None = None,
    experts_on_host: bool = False,
) -> Decoder:
    """Reads a model with its tokenizer. No code from it is run.

    Args:
        source: A name on the Hugging Face hub (NAME@REVISION pins it), a folder in that format,
            a folder that `fit` or `save` wrote, or one checkpoint inside that.
        dtype: "float32" or "bfloat16". By default float32 on a CPU, and bfloat16 elsewhere.
        tokenizer: A hub name, a folder or a tokenizer.json, to use instead of the model's own.
        mesh: Such as "tensor=4", or "auto" for all devices. Each gets only its own part.
        experts_on_host: Puts no expert on the device. The model then runs with `expert_slots`.
    """
    if experts_on_host and mesh is not None:
        raise KvlabError(NO_MESH)
    model = _read(source, dtype, tokenizer, mesh, experts_on_host)
    return move_experts_to_host(model) if experts_on_host else model


def _read(
    source: str | Path,
    dtype: str | None,
    tokenizer: str | Path | None,
    mesh: MeshLike | None,
    experts_on_host: bool,
) -> Decoder:
    dtype = io.from_dict({"dtype": dtype or "auto"}).dtype
    other = None if tokenizer is None else load_tokenizer(tokenizer)
    path = reader.download(str(source)) if is_hub_name(source) else as_path(source)
    if not is_remote(path) and (path / "config.json").is_file():
        return reader.read_model(path, str(source), dtype, other, mesh, experts_on_host)

    def read(step: int) -> Decoder:
        description = checkpoints.description(step)
        if "config" not in description:
            raise KvlabError(f"{path} is a stage of a run. Finish the run, and give its folder.")
        config = io.from_dict(description["config"] | {"dtype": dtype}, str(path))
        own = description["tokenizer"] and tokenizer_from_dict(description["tokenizer"])
        shapes = jax.eval_shape(for_inference, abstract_model(config, other or own))
        on_host = expert_names(shapes) if experts_on_host else ()
        made = mesh_for(config, mesh)
        require_room_for_weights(shapes, made, on_host)
        return checkpoints.read(step, "weights", shapes, made, on_host)

    if path.name.isdecimal() and path.parent.name == "checkpoints" and path.is_dir():
        checkpoints = Checkpoints(path.parent.parent)
        return read(int(path.name))
    if not (checkpoints := Checkpoints(path)).steps():
        inside = sorted(path.glob("*/checkpoints")) or sorted(path.glob("*/*/checkpoints"))
        remedy = "Give a run's --out folder, a folder with a config.json, or a name on the hub."
        remedy = f"Did you mean {inside[0].parent}?" if inside else remedy
        raise KvlabError(f"Found no checkpoint in {path}. {remedy}")
    return checkpoints.read_newest(read)


def loaded(
    model: Decoder | str | Path, mesh: MeshLike | None = None, experts_on_host: bool = False
) -> Decoder:
    """For functions that take a model or whatever `load` takes. The model is left as it is."""
    if not isinstance(model, Decoder):
        return load(model, mesh=mesh, experts_on_host=experts_on_host)
    if experts_on_host:
        if mesh is not None or mesh_of(model) is not None:
            raise KvlabError(NO_MESH)
        return model if model.host_experts else move_experts_to_host(nnx.clone(model))
    model.require_resident()
    if mesh is None:
        return model
    return jax.device_put(model, weight_shardings(model, mesh_for(model.config, mesh)))


def save(model: Decoder, path: str | Path) -> None:
    """Writes the weights, config and tokenizer to a new or empty folder."""
    path, model = as_path(path), model.require_resident()
    with hosts.together():
        check_vacant(path)
    with Checkpoints(path).writer(keep=1) as write:
        write(0, describe(model), weights=model)


def export(model: Decoder | str | Path, out: str | Path) -> Export:
    """Writes a new folder that transformers loads, if the model fits one of its families."""
    out = Path(out).expanduser()
    check_vacant(out)
    return Export(writer.write_model(loaded(model), out), out)


def describe(model: Decoder) -> dict[str, Any]:
    """All that rebuilds a model but its weights."""
    tokenizer = model.tokenizer and model.tokenizer.to_dict()
    return {"config": io.to_dict(model.config), "tokenizer": tokenizer}
