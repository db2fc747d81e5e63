"""The two tokenizers: UTF-8 bytes, and a wrapper around a Hugging Face tokenizer.json.

BOS and EOS are the tokens that mark the beginning and the end of a sequence.
"""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from kvlab.data import chat
from kvlab.errors import KvlabError

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class ByteTokenizer:
    """A tokenizer whose ids are UTF-8 bytes, with 256 as the EOS token."""

    vocab_size: ClassVar[int] = 257
    eos_id: ClassVar[int] = 256
    chat_template: ClassVar[None] = None
    special_tokens: ClassVar[tuple[tuple[str, str], ...]] = ()
    added_ids: ClassVar[tuple[list[int], list[int]]] = ([], [])
    template_variables: ClassVar[Mapping[str, Any]] = {}

    def with_options(
        self, add_bos_token: bool | None = None, chat_template_args: Mapping[str, Any] | None = None
    ) -> "ByteTokenizer":
        """Returns this tokenizer, and warns if the options need a BOS token or a chat template."""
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

    def is_byte_fallback(self, token: int) -> bool:
        return False

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def identity(self) -> dict[str, Any]:
        return self.to_dict()

    def hub_files(self) -> dict[str, Any]:
        """Returns Hugging Face files for an equivalent BPE tokenizer with only byte fallback."""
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
        files = HuggingFaceTokenizer(json.dumps(definition), self.eos_id, None, roles).hub_files()
        files["tokenizer_config.json"]["split_special_tokens"] = True  # EOS's name is plain text
        return files


@dataclass(frozen=True)
class HuggingFaceTokenizer:
    """A Hugging Face fast tokenizer, with its special tokens and chat template."""

    definition: str = field(repr=False)  # the text of a tokenizer.json
    eos_id: int | None
    chat_template: str | None = field(default=None, repr=False)
    special_tokens: tuple[tuple[str, str], ...] = ()  # such as ("bos_token", "<s>")
    chat_template_args: str = "{}"  # as JSON, since a model's static fields must be hashable
    # Special tokens that config.json gives and the tokenizer lacks. Only `identity` uses them.
    overruled_tokens: tuple[tuple[str, str], ...] = field(default=(), compare=False, repr=False)
    # tokenizer_config.json's add_bos_token, where it overrules `definition`.
    stated_add_bos: bool | None = field(default=None, repr=False)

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
            changes["stated_add_bos"] = None
            opening, closing = self._defined_ids
            bos = self._bos_ids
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
        """The ids that go before and after a plain text, such as BOS and EOS."""
        if self.stated_add_bos is None:
            return self._defined_ids
        return self._bos_ids if self.stated_add_bos else [], self._defined_ids[1]

    @property
    def _bos_ids(self) -> list[int]:
        named = self.backend.token_to_id(dict(self.special_tokens).get("bos_token", ""))
        return self._defined_ids[0] or ([] if named is None else [named])

    @cached_property
    def _defined_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the definition's post-processor puts before and after a text."""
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
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, text: str, add_special_tokens: bool = True) -> np.ndarray:
        """Returns a text's ids, with the special tokens added unless the text already has them."""
        ids = np.asarray(self.backend.encode(text, add_special_tokens=False).ids, np.int32)
        return self.with_closing(self.with_opening(ids)) if add_special_tokens else ids

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        # Before tokenizers 1.0, the plain form spends a quarter of its time on character offsets.
        encode = getattr(self.backend, "encode_batch_fast", self.backend.encode_batch)
        found = encode(texts, add_special_tokens=False)
        return [self.with_closing(self.with_opening(np.asarray(x.ids, np.int32))) for x in found]

    def with_opening(self, ids: np.ndarray) -> np.ndarray:
        """Prepends the BOS that the tokenizer adds, unless it is there, as in a rendered chat."""
        opening = self.added_ids[0]
        return ids if ids[: len(opening)].tolist() == opening else np.insert(ids, 0, opening)

    def with_closing(self, ids: np.ndarray) -> np.ndarray:
        """Appends the EOS that the tokenizer adds, unless it is there."""
        closing = self.added_ids[1]
        if not closing or ends_with(self, ids, closing[-1]):
            return ids
        return np.insert(ids, len(ids), closing)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode([int(token) for token in tokens])

    def token_text(self, token: int) -> str:
        """Returns one token's text, even for a special token, which `decode` drops."""
        return self.backend.decode([token], skip_special_tokens=False)

    def is_byte_fallback(self, token: int) -> bool:
        """Returns whether a token is one of SentencePiece's byte tokens, such as <0x0A>."""
        return bool(_BYTE_TOKEN.fullmatch(self.backend.id_to_token(token) or ""))

    def to_dict(self) -> dict[str, Any]:
        options = {
            "chat_template_args": json.loads(self.chat_template_args) or None,
            "add_bos_token": self.stated_add_bos,
        }
        return {
            "kind": "huggingface",
            "definition": self.definition,
            "eos_id": self.eos_id,
            "chat_template": self.chat_template,
            "special_tokens": dict(self.special_tokens),
        } | {name: x for name, x in options.items() if x is not None}

    def identity(self) -> dict[str, Any]:
        """Returns the description whose hash tells which tokenizer made a stored result.

        Earlier releases counted `overruled_tokens` as special tokens. They stay in the description
        so that those hashes match, unless the chat template reads them and so gives other prompts.
        `stated_add_bos` changes no chat and is left out: for plain text, also compare `added_ids`.
        """
        template = self.chat_template or ""
        unread = [(role, x) for role, x in self.overruled_tokens if role not in template]
        stored = {name: x for name, x in self.to_dict().items() if name != "add_bos_token"}
        return stored | {"special_tokens": dict(sorted([*self.special_tokens, *unread]))}

    def hub_files(self) -> dict[str, Any]:
        """Returns the contents of Hugging Face's tokenizer files, by name."""
        # The generic class takes tokenizer.json as it is. A family's own would rebuild it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **dict(self.special_tokens)}
        settings |= {"chat_template": self._template_with_defaults()} if self.chat_template else {}
        definition = self.with_options(self.stated_add_bos).definition
        return {"tokenizer.json": json.loads(definition), "tokenizer_config.json": settings}

    def _template_with_defaults(self) -> str:
        """Returns the chat template, preceded by lines that set its arguments as defaults.

        Hugging Face's files have no other place for arguments. The lines render as nothing.
        """
        lines = [
            # transformers always passes the special tokens, and None for absent `documents`.
            f"{{% set {name} = {value!r} %}}\n"
            if name in dict(self.special_tokens) or name == "documents"
            else f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
            for name, value in json.loads(self.chat_template_args).items()
            if name in chat.variables_read(self.chat_template)
        ]
        return "".join(lines) + (self.chat_template or "")


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def ends_with(tokenizer: Tokenizer, ids: np.ndarray, token: int) -> bool:
    """Returns whether `ids` end with `token`, ignoring whitespace such as a final newline."""
    last = ids[-4:].tolist()[::-1]
    after = last[: last.index(token)] if token in last else None
    return after is not None and not any(tokenizer.token_text(x).strip() for x in after)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Returns how many tokens two sequences share at their start."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _wants_bos(add_bos_token: bool | None, available: bool) -> bool:
    if not isinstance(add_bos_token, bool | None):
        raise KvlabError(f"add_bos_token must be True or False, not {add_bos_token!r:.40}.")
    if add_bos_token and not available:
        logging.getLogger("kvlab").warning(
            "add_bos_token has no effect, since the tokenizer has no BOS token."
        )
    return bool(add_bos_token)


def tokenizer_from_dict(stored: dict[str, Any]) -> Tokenizer:
    """Rebuilds a tokenizer from the result of its `to_dict`."""
    if stored["kind"] == "bytes":
        return ByteTokenizer()
    roles = tuple(sorted(stored["special_tokens"].items()))
    arguments = json.dumps(stored.get("chat_template_args", {}))
    return HuggingFaceTokenizer(
        *(stored["definition"], stored["eos_id"], stored["chat_template"], roles, arguments),
        stated_add_bos=stored.get("add_bos_token"),
    )
