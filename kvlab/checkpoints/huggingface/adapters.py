"""Detects PEFT adapters such as LoRA, which kvlab does not apply, and refuses or warns."""

import logging
from pathlib import Path

from kvlab.checkpoints.huggingface import shards
from kvlab.errors import KvlabError

CONFIG = "adapter_config.json"
_FILES = (CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_REMEDY = "Merge it into its base model with PEFT's merge_and_unload(), and load what that saves."


def refuse_lone_adapter(
    folder: Path, source: str | None = None, needs_weights: bool = True
) -> None:
    """Refuses a folder that has an adapter and no whole model.

    `needs_weights` is False while only a model's small files have been downloaded.
    """
    has_weights = any((folder / name).exists() for name in (shards.SINGLE, shards.INDEX))
    has_model = (folder / "config.json").exists() and (has_weights or not needs_weights)
    if _adapter_files(folder) and not has_model:
        raise KvlabError(
            f"{source or folder} holds a PEFT adapter, such as LoRA, and no whole model. kvlab "
            f"does not apply adapters. {_REMEDY}"
        )


def warn_of_adapter(folder: Path, source: str) -> None:
    if found := _adapter_files(folder):
        logging.getLogger("kvlab").warning(
            "%s holds an adapter (%s) beside its weights. kvlab ignores adapters, and loads the "
            "weights alone. %s",
            *(source, ", ".join(found), _REMEDY),
        )


def _adapter_files(folder: Path) -> list[str]:
    return [name for name in _FILES if (folder / name).exists()]
