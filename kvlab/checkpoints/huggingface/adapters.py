"""Refuses PEFT adapters such as LoRA, which kvlab does not apply."""

from pathlib import Path

from kvlab.errors import KvlabError

CONFIG = "adapter_config.json"
_FILES = (CONFIG, "adapter_model.safetensors", "adapter_model.bin")


def refuse_adapter(folder: Path, source: str) -> None:
    """Refuses a folder with an adapter, even beside whole weights: transformers would apply it."""
    if found := ", ".join(name for name in _FILES if (folder / name).exists()):
        raise KvlabError(
            f"{source} holds a PEFT adapter, such as LoRA, which kvlab does not apply. Merge it "
            "into its base model with PEFT's merge_and_unload(), and save that to a new folder. "
            f"To load weights that lie beside it as they are, use a copy without {found}."
        )
