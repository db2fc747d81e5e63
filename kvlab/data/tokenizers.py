"""Bytes, or a Hugging Face tokenizer."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kvlab.data import chat, hub
from kvlab.errors import KvlabError
from kvlab.files import read_json
from kvlab.text_files import read_text

TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "config.json"),
]
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


@dataclass(frozen=True)
class ByteTokenizer:
    """UTF-8 bytes, and one more id that ends a document."""

    vocab_size: ClassVar[int] = 257
    eos_id: ClassVar[int] = 256
    chat_template: ClassVar[None] = None
    special_tokens: ClassVar[tuple[tuple[str, str], ...]] = ()
    template_variables: ClassVar[Mapping[str, Any]] = {}

    def with_options(
        self, add_bos_token: bool | None = None, chat_template_args: Mapping[str, Any] | None = None
    ) -> "ByteTokenizer":
        """Warns of options that ask for a BOS token or a chat template, since it has neither."""
        _wants_bos(add_bos_token, available=False)
        if chat_template_args is not None:
            chat.checked_arguments(None, chat_template_args)
        return self

    def encode(self, text: str, add_special_tokens: bool = True) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(int(token) for token in tokens if token < 256).decode(errors="replace")

    def token_text(self, token: int) -> str:
        return self.decode([token])

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def identity(self) -> dict[str, Any]:
        return self.to_dict()

    def hub_files(self) -> dict[str, Any]:
        """As a BPE that knows no word, and so falls back to bytes."""
        end = "<|endoftext|>"
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {end: self.eos_id}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        definition = {
            "version": "1.0",
            "added_tokens": [{"id": self.eos_id, "content": end, "special": True, **flags}],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
            "decoder": {"type": "ByteFallback"},
        }
        roles = (("eos_token", end),)
        return HuggingFaceTokenizer(json.dumps(definition), self.eos_id, None, roles).hub_files()


@dataclass(frozen=True)
class HuggingFaceTokenizer:
    definition: str = field(repr=False)  # the text of a tokenizer.json
    eos_id: int | None
    chat_template: str | None = field(default=None, repr=False)
    special_tokens: tuple[tuple[str, str], ...] = ()  # such as ("bos_token", "<s>")
    chat_template_args: str = "{}"  # as JSON, since a model's static fields must be hashable

    def with_options(
        self, add_bos_token: bool | None = None, chat_template_args: Mapping[str, Any] | None = None
    ) -> "HuggingFaceTokenizer":
        """Returns a copy with the options that are not None.

        Args:
            add_bos_token: Whether plain text starts with the BOS token. A chat template decides
                that for itself.
            chat_template_args: Variables for the template, such as {"enable_thinking": False}.
        """
        changes: dict[str, Any] = {}
        if add_bos_token is not None:
            opening, closing = self.added_ids
            named = self.backend.token_to_id(dict(self.special_tokens).get("bos_token", ""))
            bos = opening or ([] if named is None else [named])
            wanted = bos if _wants_bos(add_bos_token, available=bool(bos)) else []
            if wanted != opening:
                changes["definition"] = self._definition_that_adds(wanted, closing)
        if chat_template_args is not None:
            given = chat.checked_arguments(self.chat_template, chat_template_args)
            merged = json.loads(self.chat_template_args) | given
            changes["chat_template_args"] = json.dumps(dict(sorted(merged.items())))
        return dataclasses.replace(self, **changes) if changes else self

    def _definition_that_adds(self, opening: list[int], closing: list[int]) -> str:
        names = {token: self.backend.id_to_token(token) for token in opening + closing}

        def template(sequence: str) -> list[dict[str, Any]]:
            before, after = (
                [{"SpecialToken": {"id": names[token], "type_id": 0}} for token in side]
                for side in (opening, closing)
            )
            return [*before, {"Sequence": {"id": sequence, "type_id": 0}}, *after]

        processor = {
            "type": "TemplateProcessing",
            "single": template("A"),
            "pair": template("A") + template("B"),
            "special_tokens": {x: {"id": x, "ids": [n], "tokens": [x]} for n, x in names.items()},
        }
        return json.dumps(json.loads(self.definition) | {"post_processor": processor})

    @cached_property
    def added_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before and after a text, such as BOS and EOS."""
        bare, whole = (self.backend.encode("a 0", add_special_tokens=x).ids for x in (False, True))
        start = max(n for n in range(len(whole) + 1) if whole[n : n + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    @property
    def template_variables(self) -> Mapping[str, Any]:
        return dict(self.special_tokens) | json.loads(self.chat_template_args)

    @cached_property
    def backend(self) -> Any:
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, text: str, add_special_tokens: bool = True) -> np.ndarray:
        encoding = self.backend.encode(text, add_special_tokens=add_special_tokens)
        return np.asarray(encoding.ids, np.int32)

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        return [np.asarray(x.ids, np.int32) for x in self.backend.encode_batch(texts)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in tokens])

    def token_text(self, token: int) -> str:
        """A special token's too."""
        return self.backend.decode([token], skip_special_tokens=False)

    def to_dict(self) -> dict[str, Any]:
        arguments = json.loads(self.chat_template_args)
        return {
            "kind": "huggingface",
            "definition": self.definition,
            "eos_id": self.eos_id,
            "chat_template": self.chat_template,
            "special_tokens": dict(self.special_tokens),
        } | ({"chat_template_args": arguments} if arguments else {})

    def identity(self) -> dict[str, Any]:
        """What a stored result hashes, to tell whether this tokenizer made it."""
        return self.to_dict()

    def hub_files(self) -> dict[str, Any]:
        # The generic class takes tokenizer.json as it is. A family's own would rebuild it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **dict(self.special_tokens)}
        settings |= {"chat_template": self.chat_template} if self.chat_template else {}
        return {"tokenizer.json": json.loads(self.definition), "tokenizer_config.json": settings}


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def _wants_bos(add_bos_token: bool | None, available: bool) -> bool:
    if not isinstance(add_bos_token, bool | None):
        raise KvlabError(f"add_bos_token must be True or False, not {add_bos_token!r:.40}.")
    if add_bos_token and not available:
        logging.getLogger("kvlab").warning(
            "add_bos_token has no effect, since the tokenizer has no BOS token."
        )
    return bool(add_bos_token)


def tokenizer_from_dict(stored: dict[str, Any]) -> Tokenizer:
    if stored["kind"] == "bytes":
        return ByteTokenizer()
    roles = tuple(sorted(stored["special_tokens"].items()))
    arguments = json.dumps(stored.get("chat_template_args", {}))
    return HuggingFaceTokenizer(
        stored["definition"], stored["eos_id"], stored["chat_template"], roles, arguments
    )


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Takes `bytes`, a tokenizer.json, a folder with one, or a name on the hub."""
    if name == "bytes":
        return ByteTokenizer()
    on_hub = hub.is_hub_name(name) and not str(name).endswith(".json")
    path = hub.download(str(name), TOKENIZER_FILES) if on_hub else Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise KvlabError(f"Found no tokenizer.json at {name}. Name a model or folder with one.")
    return read_tokenizer(path)


def read_tokenizer(path: Path) -> HuggingFaceTokenizer:
    """Reads a tokenizer.json, and the special tokens and chat template that lie beside it."""
    folder, stored = path.parent, read_json(path)
    settings = _optional(folder / "special_tokens_map.json")
    settings |= _optional(folder / "tokenizer_config.json")
    try:
        listed = settings.get("added_tokens_decoder", {}).items()
        added = {int(number): {"id": int(number), **token} for number, token in listed}
        added |= {token["id"]: token for token in stored.get("added_tokens", ())}
        stored["added_tokens"] = [added[number] for number in sorted(added)]
        # A stored truncation or padding would silently cut or stuff every document.
        definition = json.dumps(stored | {"truncation": None, "padding": None})
        backend = HuggingFaceTokenizer(definition, None).backend
    except Exception as error:  # the library raises plain Exceptions
        raise KvlabError(f"{path} is not a Hugging Face tokenizer.json: {error}") from error
    roles, model = {}, _optional(folder / "config.json")
    for role in _ROLES:
        token, number = settings.get(role), model.get(f"{role}_id")
        number = next(iter(number), None) if isinstance(number, list) else number
        if not token and isinstance(number, int) and number >= 0:
            token = backend.id_to_token(number)
        if token:
            roles[role] = token["content"] if isinstance(token, dict) else token
    eos_id = backend.token_to_id(roles["eos_token"]) if "eos_token" in roles else None
    template = read_chat_template(folder)
    return HuggingFaceTokenizer(definition, eos_id, template, tuple(sorted(roles.items())))


def read_chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    stated = _optional(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}.get("default")
    return stated


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
