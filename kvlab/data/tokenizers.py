"""Bytes, or a Hugging Face tokenizer."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kvlab.errors import KvlabError
from kvlab.files import read_json


@dataclass(frozen=True)
class ByteTokenizer:
    """UTF-8 bytes, and one more id that ends a document."""

    vocab_size: ClassVar[int] = 257
    eos_id: ClassVar[int] = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(int(token) for token in tokens if token < 256).decode(errors="replace")

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "bytes"}


@dataclass(frozen=True)
class HuggingFaceTokenizer:
    definition: str = field(repr=False)  # the text of a tokenizer.json
    eos_id: int | None

    @cached_property
    def backend(self) -> Any:
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, text: str) -> np.ndarray:
        return np.asarray(self.backend.encode(text).ids, np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in tokens])

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "huggingface", "definition": self.definition, "eos_id": self.eos_id}


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def tokenizer_from_dict(stored: dict[str, Any]) -> Tokenizer:
    if stored["kind"] == "bytes":
        return ByteTokenizer()
    return HuggingFaceTokenizer(stored["definition"], stored["eos_id"])


def load_tokenizer(name: str) -> Tokenizer:
    """Takes `bytes`, a tokenizer.json, a folder with one, or a name on the hub."""
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name).expanduser()
    path = path if path.exists() else _download(name)
    path = path / "tokenizer.json" if path.is_dir() else path
    # A stored truncation or padding would silently cut or stuff every document.
    definition = json.dumps(read_json(path) | {"truncation": None, "padding": None})
    try:
        backend = HuggingFaceTokenizer(definition, None).backend
    except Exception as error:  # the library raises plain Exceptions
        raise KvlabError(f"{path} is not a Hugging Face tokenizer.json: {error}") from error
    return HuggingFaceTokenizer(definition, _eos_id(path.parent, backend))


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(name, "tokenizer.json")
        for companion in ("tokenizer_config.json", "config.json"):
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download(name, companion)
    except Exception as error:  # its HTTP client's errors share no base class with its own
        raise KvlabError(
            f"Found no tokenizer {name!r} on disk or on the hub ({type(error).__name__}). Check "
            "the name and the connection, or set data.tokenizer to a folder or to 'bytes'."
        ) from error
    return Path(path)


def _eos_id(folder: Path, backend: Any) -> int | None:
    def setting(file: str, key: str) -> Any:
        return read_json(folder / file).get(key) if (folder / file).exists() else None

    if token := setting("tokenizer_config.json", "eos_token"):
        return backend.token_to_id(token["content"] if isinstance(token, dict) else token)
    ids = setting("config.json", "eos_token_id")
    return next(iter(ids), None) if isinstance(ids, list) else ids
