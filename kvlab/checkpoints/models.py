"""The public functions that read and write whole models: `load`, `save` and `export`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from kvlab.checkpoints import store
from kvlab.checkpoints.caches.folder import save_cache
from kvlab.checkpoints.huggingface import peft_writer, writer
from kvlab.checkpoints.loader import STORED_DTYPE, Loader
from kvlab.checkpoints.own_format import describe
from kvlab.checkpoints.sources import CONFIG_FILES, Described, described, tensor_names
from kvlab.checkpoints.store import Checkpoints
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.data import hub
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.errors import KvlabError, unknown
from kvlab.io import files
from kvlab.model import size
from kvlab.model.building import enable_compilation_cache
from kvlab.model.cache import Cache
from kvlab.model.decoder import Decoder
from kvlab.model.longrope import with_rope_factors
from kvlab.model.mesh import mesh_for
from kvlab.model.moe.offloading import (
    NO_MESH,
    check_expert_dtype,
    move_experts_to_host,
)
from kvlab.model.weight_dtypes import check_weight_dtype
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike, mesh_of
from kvlab.parallel.sharding import weight_shardings
from kvlab.report import display

# Settings in which an adapter's run may differ from its base. Loading itself may untie the tables.
_HARMLESS = (
    *("train.", "data.", "sampling.", "dtype", "context", "max_positions"),
    *("tie_embeddings", "moe.balance_weight"),
)


@dataclass(frozen=True)
class Export(display.Shown):
    """The result of `export`: the Hugging Face architecture and the folder written."""

    family: str  # the `model_type` of transformers
    out: Path
    is_adapter: bool = False  # whether the folder holds only a LoRA adapter


def load(
    source: str | Path,
    dtype: str | None = None,
    *,
    tokenizer: str | Path | None = None,
    mesh: MeshLike | None = None,
    experts_on_host: bool = False,
    revision: str | None = None,
    add_bos_token: bool | None = None,
    chat_template_args: Mapping[str, Any] | None = None,
    expert_dtype: str | None = None,
    plain_sampling: bool = False,
    weight_dtype: str | None = None,
    base_model: str | Path | None = None,
    rope_factors: str | None = None,
) -> Decoder:
    """Loads a model with its tokenizer. No code from the checkpoint is run.

    Of generation_config.json, kvlab applies do_sample, temperature, top_k, top_p, min_p,
    repetition_penalty, eos_token_id, suppress_tokens, begin_suppress_tokens, min_new_tokens and
    stop_strings. It ignores max_length and max_new_tokens. A model without a tokenizer.json works
    on token ids.

    Args:
        source: A name on the Hugging Face hub (NAME@REVISION pins it), a folder in that format,
            a LoRA adapter in PEFT's, a folder that `fit` or `save` wrote, or a single checkpoint
            from such a folder.
        dtype: "float32" or "bfloat16". By default float32 on a CPU, and bfloat16 elsewhere.
            "stored" chooses bfloat16 only if that rounds no weight.
        tokenizer: A hub name, a folder or a tokenizer.json, to use instead of the model's own.
        mesh: Such as "tensor=4", or "auto" for all devices. Each loads only its own shard.
        experts_on_host: Keeps the experts in host memory. The model then runs with `expert_slots`.
        revision: A branch, tag or commit of a model on the hub.
        add_bos_token: Whether plain text starts with the BOS token. By default, as the tokenizer
            says. The choice is saved and exported with the model.
        chat_template_args: Variables for the chat template, such as `{"enable_thinking": False}`.
            `save` stores them, and `export` makes them the template's defaults.
        expert_dtype: "int8" rounds the experts on the host, which halves their bytes in bfloat16.
            Those that are published as FP8 or MXFP4 stay so in any case.
        plain_sampling: Drops the model's generation settings, other than its temperature, top-k,
            top-p, repetition penalty and stop tokens.
        weight_dtype: "int8" or "int4" quantises each weight as it is read. Those that are published
            in as few bits, as FP8 or MXFP4, stay as they are. A scorer or predictor serves a model
            in every weight dtype. A saved KV cache or a run folder serves only the one that made
            it.
        base_model: For an adapter, the model under it, instead of the one that it names. A model in
            the adapter's folder is its base, as in transformers. A base with other weights is
            noticed only if kvlab trained the adapter.
        rope_factors: "short" or "long" fixes LongRoPE's factors. By default the length of each
            sequence chooses them. "long" changes the logits of short texts, and "short" ends the
            context at its original length.
    """
    enable_compilation_cache()
    if not isinstance(source, str | Path):
        raise KvlabError(
            f"Cannot load a model from a {type(source).__name__}. Give a name on the hub or a "
            "folder. kvlab.build makes a new model from a config."
        )
    if experts_on_host and mesh is not None:
        raise KvlabError(NO_MESH)
    check_expert_dtype(expert_dtype, experts_on_host)
    check_weight_dtype(weight_dtype)
    if weight_dtype and expert_dtype:
        raise KvlabError("--weight-dtype quantises the experts too. Leave out --expert-dtype.")
    if dtype not in (None, STORED_DTYPE):
        io.from_dict({"dtype": dtype})
    other = None if tokenizer is None else load_tokenizer(tokenizer)
    loader = Loader(dtype or "auto", other, mesh, weight_dtype, experts_on_host, expert_dtype)
    model = loader.load(hub.at_revision(source, revision), base_model)
    if add_bos_token is not None or chat_template_args:
        model.tokenizer = model.require_tokenizer().with_options(add_bos_token, chat_template_args)
    model = model if rope_factors is None else with_rope_factors(model, rope_factors)
    return with_plain_sampling(model) if plain_sampling else model


def load_config(source: Config | Decoder | str | Path) -> Config:
    """Returns the config of a model, preset, YAML file, folder or hub name. It reads no weights."""
    return load_description(source).config


def load_description(source: Config | Decoder | str | Path, as_loaded: bool = False) -> Described:
    """Like `load_config`, and also says how the weights are quantised.

    `as_loaded` gives a folder the dtype with which `load` reads it, whichever it was saved in.
    """
    if isinstance(source, Decoder):
        return Described(source.config, False, source.weight_dtype, bool(source.rounding))
    if isinstance(source, Config):
        return Described(source)
    if not isinstance(source, str | Path):
        raise KvlabError(
            f"Expected a config, a model, or a name or path of either, not {source!r:.40}."
        )
    if files.entries(files.as_path(source)):
        found = described(source)
        return found._replace(config=replace(found.config, dtype="auto")) if as_loaded else found
    try:
        return Described(io.resolve(source))
    except KvlabError as not_a_config:
        if not hub.is_hub_name(source) or Path(source).suffix in (".yaml", ".yml"):
            raise
        try:
            hub.download(str(source), CONFIG_FILES)
        except KvlabError as error:  # a name without an owner is more likely a misspelt preset
            raise (error if "/" in str(source) else not_a_config) from None
    return described(source)


def model_size(
    config: Config | Decoder | str | Path, *, cache_dtype: str | None = None
) -> size.ModelSize:
    """Returns a model's parameter count and cache size, without reading or allocating a weight.

    Args:
        config: A config, a preset's name, a YAML file, a model, its folder or its name on the hub.
        cache_dtype: Counts a KV cache in this format, such as "int8", "k8v4" or "int4".
    """
    return size.model_size(load_config(config), cache_dtype=cache_dtype)


def write_config(config: Config | Decoder | str | Path, path: str | Path) -> None:
    """Writes a config as YAML. It may be that of a model, a preset, a folder or a hub name."""
    io.write_config(load_config(config), path)


def with_plain_sampling(model: Decoder) -> Decoder:
    """Returns a model with the same weights, and only the plain sampling settings."""
    if (plain := model.config.sampling.plain()) != model.config.sampling:
        model = nnx.clone(model)
        model.config = replace(model.config, sampling=plain)
    return model


def loaded(
    model: Decoder | str | Path, mesh: MeshLike | None = None, experts_on_host: bool = False
) -> Decoder:
    """Returns a model on `mesh`, given a model or anything that `load` accepts.

    A model that is passed in is never modified.
    """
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


def save(model: Decoder | Cache | str | Path, path: str | Path) -> None:
    """Writes the weights, config and tokenizer to a new or empty folder, in kvlab's format.

    A model that is given by name or folder keeps the precision in which it is stored.

    Given a KV cache, it writes that for `load_cache`, and the cache stays usable. The folder may
    hold an earlier cache, which is replaced only once the new one is whole.
    """
    if isinstance(model, Cache):
        save_cache(model, path)
        return
    check_can_save(path := files.as_path(path))
    model = _unrounded(model)
    with Checkpoints(path).writer(keep=1) as write:
        write(0, describe(model), weights=model)


def check_can_save(path: Path) -> None:
    store.check_location(path)
    with hosts.together():
        files.check_vacant(path, [store.FOLDER] if Checkpoints(path).holds_only_leftovers() else [])


def export(
    model: Decoder | str | Path, out: str | Path, *, merge: bool = False, dtype: str | None = None
) -> Export:
    """Writes the model as a Hugging Face checkpoint, if a supported architecture fits it.

    Quantised weights are written as the numbers that they stand for.

    A multimodal model exports as its text model, and a Qwen3.5 with experts as qwen3_next. A qwen2
    model with another tokenizer exports as llama, or smollm3 if it has windows, since AutoTokenizer
    would split its text as Qwen does. kimi-linear needs `match_params: false`. Offloaded experts
    are refused.

    Args:
        model: A model, or whatever `load` takes.
        merge: Of a model with a LoRA adapter, writes the sum. By default only the adapter is
            written, for PEFT to load. There, open a multimodal base with
            `AutoModelForImageTextToText`, and first export a base that is in kvlab's format. If
            merging overflows the device, set JAX_PLATFORMS=cpu.
        dtype: "bfloat16" or "float32", for a whole model's matrices. By default none is rounded.
        out: A new or empty folder on a local disk.
    """
    out = files.local_path(out, "The folder to export to")
    files.check_vacant(out)
    files.check_writable(out)
    if dtype not in (None, "bfloat16", "float32"):
        raise KvlabError(unknown("dtype", str(dtype), ("bfloat16", "float32")))
    model = _unrounded(model)
    if model.base is None or merge:
        return Export(writer.write_model(model, out, dtype), out)
    exact = model.rounding.source if model.rounding else model.base.source
    changed = [] if model.base.is_intact else ["whole weights or embeddings"]
    if changed := changed or _changed_settings(model, model.base.source):
        raise KvlabError(
            f"This adapter also changes {', '.join(changed)}, which kvlab writes only as part of a "
            "model. Add --merge (merge=True in Python)."
        )
    names = tensor_names(model.config, exact)
    peft_writer.write_adapter(model, names, exact, out)
    return Export(names.family.model_type, out, is_adapter=True)


def _changed_settings(model: Decoder, base: str | None) -> list[str]:
    """Returns the settings that change the logits, and that a model has other than its base."""
    if base is None:
        return []
    ours, theirs = (io.flatten(io.to_dict(x)) for x in (model.config, described(base).config))
    return [
        name for name, x in ours.items() if x != theirs.get(name) and not name.startswith(_HARMLESS)
    ]


def _unrounded(model: Decoder | str | Path) -> Decoder:
    return loaded(model) if isinstance(model, Decoder) else load(model, STORED_DTYPE)
