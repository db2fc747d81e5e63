"""Loads a tokenizer, with its special tokens and chat template, from Hugging Face's files."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvlab.data import hub, kimi_tokenizer
from kvlab.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from kvlab.errors import KvlabError
from kvlab.io.files import local_path, read_json
from kvlab.io.text_files import read_text

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_CLASSES_THAT_ADD_BOS = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")
# In order of precedence. A multimodal model may have its template only in its processor's files.
_TEMPLATE_HOLDERS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
TOKENIZER_FILES = [
    *("tokenizer.json", "special_tokens_map.json", *_TEMPLATE_HOLDERS),
    *("chat_template.jinja", "config.json", kimi_tokenizer.FILE),
]


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Loads a tokenizer from "bytes", a tokenizer.json, a folder with one, or a name on the Hub."""
    if name == "bytes":
        return ByteTokenizer()
    on_hub = hub.is_hub_name(name) and not str(name).endswith(".json")
    path = hub.download(str(name), TOKENIZER_FILES) if on_hub else local_path(name, "The tokenizer")
    path = tokenizer_file(path) if path.is_dir() else path
    if not path.is_file():
        raise KvlabError(f"Found no tokenizer.json at {name}. Name a model or folder with one.")
    return read_tokenizer(path)


def tokenizer_file(folder: Path) -> Path:
    """Returns where a model folder's vocabulary should be: tokenizer.json, except for Kimi's."""
    if (folder / kimi_tokenizer.FILE).exists() and not (folder / "tokenizer.json").exists():
        code = _read_json_if_present(folder / "tokenizer_config.json").get("auto_map")
        if "tokenization_kimi." in str(code):  # other models split text by other patterns
            return folder / kimi_tokenizer.FILE
    return folder / "tokenizer.json"


def read_tokenizer(path: Path) -> HuggingFaceTokenizer:
    """Reads a tokenizer.json, and the special tokens and chat template that lie beside it."""
    folder, settings_path = path.parent, path.with_name("tokenizer_config.json")
    model, settings = _read_json_if_present(folder / "config.json"), _read_settings(folder)
    try:
        named = _named_tokens(settings)
        listed = settings.get("added_tokens_decoder", {}).items()
        added = {int(number): {"id": int(number), **token} for number, token in listed}
    except (KvlabError, AttributeError, TypeError, ValueError) as error:
        raise KvlabError(
            f"{settings_path} has malformed special tokens ({error!s:.200}). Restore the file."
        ) from error
    is_kimi = path.name == kimi_tokenizer.FILE and path == tokenizer_file(folder)
    stored = kimi_tokenizer.read_definition(path, added) if is_kimi else read_json(path)
    try:
        added |= {token["id"]: token for token in stored.get("added_tokens", ())}
        stored["added_tokens"] = [added[number] for number in sorted(added)]
        # A stored truncation or padding would silently cut or stuff every document.
        definition = json.dumps(stored | {"truncation": None, "padding": None})
        backend = HuggingFaceTokenizer(definition, None).backend
    except Exception as error:  # the library raises plain Exceptions
        raise KvlabError(f"{path} is not a Hugging Face tokenizer.json: {error}") from error
    known = _config_tokens(model, backend) | named
    roles = {x for x in known if x in named or _has_default(x, settings, model)}
    tokenizer = HuggingFaceTokenizer(
        definition,
        # Documents need an end in training, even if only config.json names one.
        backend.token_to_id(known["eos_token"]) if "eos_token" in known else None,
        read_chat_template(folder),
        tuple((role, known[role]) for role in sorted(roles)),
        overruled_tokens=tuple((role, known[role]) for role in sorted(known.keys() - roles)),
    )
    stated = _stated_add_bos(settings) if "bos_token" in roles else None
    if stated is None or stated == bool(tokenizer.added_ids[0]):
        return tokenizer
    return dataclasses.replace(tokenizer, stated_add_bos=stated)


def read_chat_template(folder: Path) -> str | None:
    """Returns a model folder's default chat template, or None if it has none."""
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    for path in (folder / name for name in _TEMPLATE_HOLDERS):
        if stated := _read_json_if_present(path).get("chat_template"):
            break
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    stated = stated.get("default") if isinstance(stated, dict) else stated
    if not isinstance(stated, str | None):
        raise KvlabError(
            f"{path}: chat_template must be text, or a list of named templates. Restore the file."
        )
    return stated


def _read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_settings(folder: Path) -> dict[str, Any]:
    """Returns tokenizer_config.json, with its gaps filled from special_tokens_map.json."""
    settings = _read_json_if_present(folder / "tokenizer_config.json")
    token_map = _read_json_if_present(folder / "special_tokens_map.json")
    merged = {**token_map, **settings}
    if "added_tokens_decoder" not in settings:  # an older file, whose nulls the map overrides
        merged |= {role: token_map[role] for role in token_map if merged[role] is None}
    return merged


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the tokens that tokenizer_config.json names, by role."""
    named = {}
    for role in filter(settings.get, _ROLES):
        token = settings[role]
        text = token.get("content") if isinstance(token, dict) else token
        if not isinstance(text, str):
            raise KvlabError(f"{role} must be a token's text or null, not {token!r:.60}.")
        named[role] = text
    return named


def _config_tokens(model: Mapping[str, Any], backend: Any) -> dict[str, str]:
    """Returns the tokens whose ids config.json gives, by role."""
    found = {}
    for role in _ROLES:
        number = model.get(f"{role}_id")
        number = next(iter(number), None) if isinstance(number, list) else number
        if isinstance(number, int) and 0 <= number < 1 << 32:
            found[role] = backend.id_to_token(number)
    return {role: token for role, token in found.items() if token}


def _has_default(role: str, settings: Mapping[str, Any], model: Mapping[str, Any]) -> bool:
    """Returns whether transformers would take this token from the tokenizer's class, as for GPT-2.

    Only then may config.json stand in. Qwen2.5's has a bos_token_id, and its tokenizer no BOS.
    """
    name = str(settings.get("tokenizer_class") or model.get("model_type"))
    lacks_it = name in _GENERIC_CLASSES or (role == "bos_token" and name.lower().startswith("qwen"))
    return role not in settings and not lacks_it


def _stated_add_bos(settings: Mapping[str, Any]) -> bool | None:
    """Returns `add_bos_token` if the tokenizer's class applied it in transformers 4.

    DeepSeek's models were published so, with a tokenizer.json that adds no BOS.
    """
    stated, name = settings.get("add_bos_token"), str(settings.get("tokenizer_class"))
    return stated if isinstance(stated, bool) and name.startswith(_CLASSES_THAT_ADD_BOS) else None
