"""Downloads from the Hugging Face hub."""

import re
from pathlib import Path

from kvlab.errors import KvlabError


def is_hub_name(source: str | Path) -> bool:
    """Whether it looks like OWNER/MODEL or OWNER/MODEL@REVISION, and not like a mistyped path."""
    name = r"[A-Za-z0-9][\w.-]*"
    if not isinstance(source, str) or not re.fullmatch(rf"({name}/)?{name}(@[\w./-]+)?", source):
        return False
    return not (Path(source).exists() or source.startswith("runs/"))


def download(name: str, files: list[str]) -> Path:
    """The folder that holds those of the files that the repository has."""
    import huggingface_hub

    repository, _, revision = name.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=files
            )
        )
    except Exception as error:  # its HTTP client's errors share no base class with its own
        cause = str(error).strip().partition("\n")[0]
        raise KvlabError(
            f"{name!r} is no folder here, and the Hugging Face hub did not give it "
            f"({type(error).__name__}: {cause:.200}). Check the name and the connection, and "
            "run `hf auth login` for a gated model."
        ) from error
