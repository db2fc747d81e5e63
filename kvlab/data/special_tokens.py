"""Reads the special tokens from a Hugging Face model's JSON files.

Their roles are beginning of sequence (BOS), end of sequence (EOS), unknown and padding.
"""

from collections.abc import Mapping
from typing import Any

from kvlab.errors import KvlabError

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_CLASSES_THAT_ADD_BOS = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")


def merged_settings(settings: Mapping[str, Any], token_map: Mapping[str, Any]) -> dict[str, Any]:
    """Returns tokenizer_config.json, with its gaps filled from special_tokens_map.json."""
    merged = {**token_map, **settings}
    if "added_tokens_decoder" not in settings:  # an older file, whose nulls the map overrides
        merged |= {role: token_map[role] for role in token_map if merged[role] is None}
    return merged


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the tokens that tokenizer_config.json names, by role."""
    named = {}
    for role in filter(settings.get, ROLES):
        token = settings[role]
        text = token.get("content") if isinstance(token, dict) else token
        if not isinstance(text, str):
            raise KvlabError(f"{role} must be a token's text or null, not {token!r:.60}.")
        named[role] = text
    return named


def config_tokens(model: Mapping[str, Any], backend: Any) -> dict[str, str]:
    """Returns the tokens whose ids config.json gives, by role."""
    found = {}
    for role in ROLES:
        number = model.get(f"{role}_id")
        number = next(iter(number), None) if isinstance(number, list) else number
        if isinstance(number, int) and 0 <= number < 1 << 32:
            found[role] = backend.id_to_token(number)
    return {role: token for role, token in found.items() if token}


def has_default(role: str, settings: Mapping[str, Any], model: Mapping[str, Any]) -> bool:
    """Returns whether transformers would take this token from the tokenizer's class, as for GPT-2.

    Only then may config.json stand in. Qwen2.5's has a bos_token_id, and its tokenizer no BOS.
    """
    name = str(settings.get("tokenizer_class") or model.get("model_type"))
    lacks_it = name in _GENERIC_CLASSES or (role == "bos_token" and name.lower().startswith("qwen"))
    return role not in settings and not lacks_it


def stated_add_bos(settings: Mapping[str, Any]) -> bool | None:
    """Returns `add_bos_token` if the tokenizer's class applied it in transformers 4.

    DeepSeek's models were published so, with a tokenizer.json that adds no BOS.
    """
    stated, name = settings.get("add_bos_token"), str(settings.get("tokenizer_class"))
    return stated if isinstance(stated, bool) and name.startswith(_CLASSES_THAT_ADD_BOS) else None
