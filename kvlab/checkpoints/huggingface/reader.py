"""Reads a model in the Hugging Face format. Everything is checked before a weight is read."""

import dataclasses
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kvlab.checkpoints.huggingface import adapters, configs, names, shards
from kvlab.checkpoints.huggingface.adapters import refuse_lone_adapter
from kvlab.checkpoints.huggingface.families.base import Family
from kvlab.checkpoints.huggingface.generation import read_sampling
from kvlab.checkpoints.huggingface.links import AS_IS, Link
from kvlab.checkpoints.huggingface.quantised import Quantised, Scheme, Tensor, paired
from kvlab.checkpoints.huggingface.settings import HubConfig
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.data import hub
from kvlab.data.tokenizer_files import (
    TOKENIZER_FILES,
    read_chat_template,
    read_tokenizer,
    tokenizer_file,
)
from kvlab.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from kvlab.errors import KvlabError
from kvlab.io.files import read_json
from kvlab.model.building import abstract_model, for_inference
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of, require_memory_for_weights
from kvlab.model.mesh import mesh_for
from kvlab.model.moe.host_experts import Stack
from kvlab.model.moe.offloading import expert_names, move_experts_to_host
from kvlab.model.moe.packed import Matrix, Packed
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel.mesh import MeshLike
from kvlab.parallel.sharding import weight_shardings
from kvlab.report.progress import SLOW_BYTES, progress_bar


def download(name: str, revision: str | None = None) -> Path:
    """Downloads a Hub model, checking its config first so that an unsupported one fails early."""
    name = str(hub.at_revision(name, revision))
    small = [
        "config.json",
        "generation_config.json",
        shards.INDEX,
        adapters.CONFIG,
        *TOKENIZER_FILES,
    ]
    folder = hub.download(name, small)
    refuse_lone_adapter(folder, name, needs_weights=False)
    _read_config(folder, name)
    return hub.download(name, small + shards.shard_names(folder))


def read_model(
    folder: Path,
    source: str,
    dtype: str,
    tokenizer: Tokenizer | None,
    mesh: MeshLike | None,
    experts_on_host: bool,
    expert_dtype: str | None = None,
) -> Decoder:
    """Loads the model in `folder`, a tensor at a time."""
    refuse_lone_adapter(folder, source)
    stored, config, scheme = _read_config(folder, source)
    tensors = paired(_by_common_name(shards.list_tensors(folder)), scheme)
    if len(tensors) < config.num_layers:  # before the layers are built, which takes time
        raise KvlabError(
            f"{source}: config.json has {config.num_layers:,} layers, and the weights have only "
            f"{len(tensors):,} tensors. Check that the two belong together."
        )
    adapters.warn_of_adapter(folder, source)
    if ignored := configs.ignored_settings(stored):
        logging.getLogger("kvlab").warning(
            "%s: kvlab ignores %s in config.json. A library that applies this gives other logits.",
            *(source, _listed(ignored, most=20)),
        )
    is_own = tokenizer is None
    if is_own and (file := tokenizer_file(folder)).exists():
        tokenizer = read_tokenizer(file)
    elif isinstance(tokenizer, HuggingFaceTokenizer) and not tokenizer.chat_template:
        tokenizer = dataclasses.replace(tokenizer, chat_template=read_chat_template(folder))
    generation = folder / "generation_config.json"
    sampling = read_sampling(stored, read_json(generation) if generation.exists() else None)
    if not generation.exists() and is_own and tokenizer and tokenizer.chat_template:
        # Qwen3.5's config.json lists only the token that ends a document, not a turn.
        stops = [*(sampling.get("stop_tokens") or ()), tokenizer.eos_id]
        sampling["stop_tokens"] = [x for x in dict.fromkeys(stops) if x is not None]
    config = io.resolve(config, {"dtype": dtype, "sampling": sampling, "data.tokenizer": source})
    model = jax.eval_shape(for_inference, abstract_model(config, tokenizer))
    family, shapes = configs.family_of(stored), named_arrays(model)
    settings = family.complete(stored)
    links = names.Table(model, family, settings, tensors.__contains__).links()
    try:
        _check_needed(links, tensors, shapes, family)
        _check_spare(links, tensors, settings)
    except KvlabError as error:
        raise KvlabError(f"{source}: {error}") from None
    on_host = expert_names(model) if experts_on_host else ()
    arrays: dict[str, Any] = {}
    made = mesh_for(config, mesh)
    require_memory_for_weights(model, made, on_host)
    shardings = weight_shardings(shapes, made)
    # Largest first, so that the biggest temporary copies are made while memory is still free.
    links.sort(key=lambda link: -sum(shapes[name].size for name in link.array_names))
    stacks, packed = dict[str, Stack](), _packed_experts(links, tensors, on_host)
    with progress_bar("Loading", len(shapes), bytes_of(shapes) > SLOW_BYTES) as show:
        for link in links:
            for name, x in _read(link, tensors, shapes, packed).items():
                if name in on_host:
                    stacks[name] = Stack(x, expert_dtype)
                else:
                    arrays[name] = _place(x, shapes[name].dtype, shardings[name])
            show(len(arrays) + len(stacks))
    model = with_arrays(model, shapes | arrays)
    return move_experts_to_host(model, moved=stacks) if stacks else model


def _packed_experts(
    links: list[Link], tensors: Mapping[str, Tensor], on_host: Collection[str]
) -> dict[str, Quantised]:
    """Returns the offloaded experts' tensors if they can stay packed: all of them, or none.

    Experts then all have one size, on which the count of bytes moved relies.
    """
    packed, forms = {}, set()
    for link in (x for x in links if x.array_names[0] in on_host):
        for name in link.tensor_names:
            tensor = tensors[name]
            if not (isinstance(tensor, Quantised) and tensor.layout == link.layout):
                return {}
            packed[name] = tensor
            forms.add((link.array_names[0].rpartition(".")[2], tensor.block, tensor.scales.dtype))
    return packed if len(forms) == len({form[0] for form in forms}) else {}


def _read(
    link: Link,
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, Any],
    packed: Mapping[str, Quantised],
) -> Mapping[str, Matrix]:
    """Returns a link's arrays by name, in the model's dtype unless they stay packed."""
    if link.tensor_names[0] not in packed:
        return link.read(lambda name: tensors[name].read(shapes[link.array_names[0]].dtype), shapes)
    pieces, link = (
        {x: packed[x].packed() for x in link.tensor_names},
        dataclasses.replace(link, layout=AS_IS),
    )
    codes = link.read(lambda name: pieces[name].codes, shapes)
    scales = link.read(lambda name: pieces[name].scales, shapes)
    block = pieces[link.tensor_names[0]].block
    return {name: Packed(codes[name], scales[name], block) for name in codes}


def _place(x: np.ndarray, dtype: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    return jax.make_array_from_callback(
        x.shape, sharding, lambda part: np.ascontiguousarray(x[part], dtype)
    ).block_until_ready()


def _read_config(folder: Path, source: str) -> tuple[dict[str, Any], Config, Scheme]:
    stored = read_json(folder / "config.json")
    try:
        stored = configs.text_model(stored)
        return stored, configs.read_config(stored), Scheme.of(stored)
    except KvlabError as error:
        raise KvlabError(f"{source}, config.json: {error}") from None


def _by_common_name(tensors: Iterable[shards.Stored]) -> dict[str, shards.Stored]:
    found: dict[str, shards.Stored] = {}
    for tensor in tensors:
        first = found.setdefault(names.common_name(tensor.name), tensor)
        if first is not tensor:
            raise KvlabError(
                f"{first.name} in {first.file} is stored again as {tensor.name} in "
                f"{tensor.file.name}. Remove the stale one."
            )
    return found


def _check_needed(
    links: list[Link],
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, Any],
    family: Family,
) -> None:
    """Refuses a needed tensor that is missing, lacks its scales or has the wrong shape."""
    if missing := [name for link in links for name in link.tensor_names if name not in tensors]:
        raise KvlabError(
            f"Missing tensors: {_listed(names.published_name(x, family) for x in missing)}. "
            "Download the model again, and check that config.json belongs to it."
        )
    for link in links:
        shape = link.tensor_shape(shapes)
        for tensor in (tensors[name] for name in link.tensor_names):
            if isinstance(tensor, shards.Stored) and tensor.dtype not in shards.FLOATS:
                raise KvlabError(
                    f"{tensor.name} is quantised ({tensor.dtype}), and not as block FP8 or MXFP4 "
                    "with its scales and a quantization_config. Use a bfloat16 copy."
                )
            if tensor.shape != shape:
                raise KvlabError(
                    f"{tensor.name} has shape {tensor.shape}, but config.json implies {shape}. "
                    "Check that the two belong together."
                )


def _check_spare(links: list[Link], tensors: Mapping[str, Tensor], hub: HubConfig) -> None:
    """Refuses tensors that no link reads, except those known to be safe to skip."""
    needed = {name for link in links for name in link.tensor_names}
    spare = {name: tensor for name, tensor in tensors.items() if name not in needed}
    if head := spare.pop("lm_head.weight", None):
        table = tensors[
            next(link.tensor_names[0] for link in links if link.array_names[0] == "embedding")
        ]
        is_plain = isinstance(head, shards.Stored) and head.dtype in shards.FLOATS
        if not (is_plain and np.array_equal(head.read(), table.read())):
            raise KvlabError(
                f"{head.name} differs from {table.name}, though config.json ties them. Set "
                "tie_word_embeddings to false there."
            )
    if extra := [tensor.name for name, tensor in spare.items() if not names.is_unused(name, hub)]:
        raise KvlabError(
            f"Extra tensors that this architecture has no place for: {_listed(extra)}. Check that "
            "config.json belongs to these weights, and merge any adapters."
        )
    if spare:
        parts = (re.sub(rf"({names.UNUSED_PARTS})\..*", r"\1.*", x.name) for x in spare.values())
        patterns = (re.sub(r"(h|experts)\.\d+", r"\1.*", name) for name in parts)
        listed = _listed(dict.fromkeys(patterns), most=40)
        logging.getLogger("kvlab").warning("Skipped %d unused tensors: %s.", len(spare), listed)


def _listed(items: Iterable[str], most: int = 5) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")
