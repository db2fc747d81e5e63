"""Writes a model in the Hugging Face format, under the names that its family publishes."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvlab.checkpoints.huggingface import configs, names, shards
from kvlab.checkpoints.huggingface.generation import write_sampling
from kvlab.checkpoints.huggingface.links import AS_IS, Link
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.errors import KvlabError
from kvlab.io.files import new_folder, write_text
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of
from kvlab.model.mlp import MLP
from kvlab.model.weights import named_arrays
from kvlab.report.progress import SLOW_BYTES, progress_bar


def write_model(model: Decoder, out: Path) -> str:
    """Writes the model to a new folder, and returns its family's `model_type`."""
    family, stored = configs.write_config(_with_actual_mlp_width(model))
    arrays = named_arrays(model)
    links = names.Table(model, family, family.complete(stored), lambda name: False).links()
    if unplaced := arrays.keys() - {name for link in links for name in link.array_names}:
        raise KvlabError(f"{family.model_type} has no place for {min(unplaced)}. Use kvlab.save.")
    if model.config.tie_embeddings and not family.can_tie:
        links.append(Link(["embedding"], ["lm_head.weight"], AS_IS))
    stops = list(model.stop_tokens)
    stored |= {"dtype": str(arrays["embedding"].dtype), "eos_token_id": stops or None}
    stored |= {"bos_token_id": None, "pad_token_id": None}  # a family's defaults would be wrong
    files = {"config.json": stored, "generation_config.json": write_sampling(model.config, stops)}
    files |= model.tokenizer.hub_files() if model.tokenizer else {}
    if family.model_type == "qwen2" and model.tokenizer:
        logging.getLogger("kvlab").warning(
            "For a qwen2 model, AutoTokenizer always splits text as Qwen does. If the tokenizer "
            "is not Qwen's, load it with PreTrainedTokenizerFast."
        )
    if model.tokenizer and (arguments := model.tokenizer.to_dict().get("chat_template_args")):
        logging.getLogger("kvlab").warning(
            "The Hugging Face format does not store chat template arguments. Pass %s to "
            "apply_chat_template.",
            json.dumps(arguments),
        )
    with new_folder(out, last="config.json") as folder:
        for name, content in files.items():
            write_text(folder / name, json.dumps(content, indent=2) + "\n")
        with progress_bar("Writing", len(links), bytes_of(arrays) > SLOW_BYTES) as show:

            def tensors() -> Iterator[tuple[str, Any]]:
                for done, link in enumerate(links, start=1):
                    for name, x in link.write(arrays).items():
                        yield names.published_name(name, family), x
                    show(done)

            shards.write_tensors(folder, tensors())
    return family.model_type


def _with_actual_mlp_width(model: Decoder) -> Config:
    """Returns the model's config with the MLP width that `match_params` chose stated explicitly."""
    widths = {block.mlp.up.out_features for block in model.blocks if isinstance(block.mlp, MLP)}
    if len(widths) > 1:
        return model.config
    width = min(widths, default=model.config.mlp_width)
    return io.resolve(model.config, {"match_params": False, "mlp_width": width})
