"""Translates between a Hugging Face config.json and a kvlab config."""

import re
from collections.abc import Mapping
from typing import Any

from kvlab.checkpoints.huggingface.families import FAMILIES
from kvlab.checkpoints.huggingface.families.base import Family, delta_sizes, dense_layers, kv_heads
from kvlab.checkpoints.huggingface.settings import Settings, ignored_rope_keys
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.errors import KvlabError

_LONGEST_DEFAULT_CONTEXT = 1024
# Configs carry many keys that change nothing. Those with these words usually change the logits.
_AFFECTS_LOGITS = re.compile(
    "(?<!p)rope|rotary|alibi|ntk|logn|softcap|soft_cap|clip|multiplier|scal(e|ing|ar)|"
    "qk_(layer)?norm|attn_factor|attention_factor|temperature_tuning|chunk_attention|"
    "attention_chunk|sparse_att|per_layer_config|parallel_(attn|residual|block)|use_mup|"
    "bidirectional|swiglu_limit"
)
_FOR_TRAINING = re.compile("init|loss|grad|dropout|lora_")
_IDLE_AT_ONE = re.compile("(?!att(n|ention)_(mul|sca)).*(factor|multiplier|scale|scaling|pct)")
_WRAPPERS = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_WRAPPERS_KEYS = ("tie_word_embeddings", "eos_token_id", "quantization_config", "quantization")
_FINE_TUNING = {"learning_rate": 5e-5, "muon_learning_rate": 5e-4, "batch_size": 8, "remat": True}


def text_model(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config.json as it is, or the text model's if it wraps one with a vision model."""
    if (wrapper := str(stored.get("model_type"))) not in _WRAPPERS:
        return dict(stored)
    if not isinstance(text := stored.get("text_config"), dict):
        raise KvlabError(f"A {wrapper} model must have a text_config. Restore the file.")
    outer = {key: stored[key] for key in _WRAPPERS_KEYS if stored.get(key) is not None}
    return {"model_type": _WRAPPERS[wrapper]} | text | outer


def family_of(stored: Mapping[str, Any]) -> Family:
    """Returns the family that a text model's config.json names."""
    if (model_type := str(stored.get("model_type"))) not in FAMILIES:
        raise KvlabError(
            f"The architecture {model_type!r} is not supported. kvlab reads: "
            f"{', '.join([*FAMILIES, *_WRAPPERS])}."
        )
    return FAMILIES[model_type]


def read_config(stored: Mapping[str, Any]) -> Config:
    """Returns the kvlab config for a config.json, with training settings for fine-tuning."""
    family = family_of(stored)
    try:
        _check_counts(hub := family.complete(stored))
        settings = family.read(hub)
        context = min(settings["max_positions"] or 1 << 30, _LONGEST_DEFAULT_CONTEXT)
        if len(settings.get("moe.dense_layers", ())) >= settings["num_layers"]:
            settings = {key: x for key, x in settings.items() if not key.startswith("moe.")}
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise KvlabError(f"A setting has the wrong type ({error}). Restore the file.") from error
    return io.from_dict(settings | {"context": context, "train": _FINE_TUNING})


def refuse_ignored_settings(stored: Mapping[str, Any]) -> None:
    """Refuses a config.json whose makers' own code would give other logits than kvlab."""
    if ignored := ignored_settings(stored):
        raise KvlabError(
            f"kvlab does not apply {', '.join(ignored):.300}, which can change the logits. If the "
            "model was not trained with that, delete it from the file, in a local copy."
        )


def ignored_settings(stored: Mapping[str, Any]) -> list[str]:
    """Returns the keys that kvlab does not read, but whose names suggest an effect on logits."""
    family = family_of(stored)
    settings = family.read(hub := family.complete(stored))
    family.rotates_neighbours(hub)
    unread = {key for key in stored.keys() - hub.keys_read if stored[key]}
    suspects = {
        key
        for key in unread - {"rope_parameters"}
        if _AFFECTS_LOGITS.search(key) and not _FOR_TRAINING.search(key)
        if stored[key] is True or stored[key] != 1 or not _IDLE_AT_ONE.fullmatch(key)
    }
    if settings.get("qk_norm"):  # Qwen3-Coder states what its family implies
        suspects.discard("use_qk_norm")
    if settings["positions"] != "rope":  # such a model's config may still inherit these
        return sorted(suspects - {"rope_theta"})
    return sorted(suspects) + ignored_rope_keys(hub)


def _check_counts(hub: Mapping[str, Any]) -> None:
    """Validates counts early, since families build lists from them before the config's checks."""
    for key in {"num_hidden_layers", "n_layer"} & hub.keys():
        io.from_dict({"num_layers": hub[key]})
    for key in ("moe_intermediate_size", "n_shared_experts"):  # their product could repeat a list
        if not isinstance(hub.get(key), int | float | None):
            raise KvlabError(f"{key} must be a number, not {hub[key]!r:.40}. Restore the file.")


def write_config(config: Config) -> tuple[Family, Settings]:
    """Returns the first family that can represent the model, and its config.json.

    A family can if its config.json reads back as a model that computes the same logits.
    """
    wanted, misses = _logit_settings(config), {}
    if foreign := set(wanted["attention"]) - {"gqa", "mla", "gdn", "kda"}:
        raise KvlabError(
            f"No Hugging Face family has {min(foreign)} attention. Use kvlab.save for this model."
        )
    for name, family in FAMILIES.items():
        try:
            found = _logit_settings(read_config(stored := family.write(config)))
        except KvlabError:
            continue
        misses[name] = [
            f"{key} = {found[key]!r} (not {wanted[key]!r})"
            for key in wanted
            if found.get(key, wanted[key]) != wanted[key]
        ]
        misses[name] += family.needs(config)
        if not misses[name]:
            return family, stored
    nearest = min(misses, key=lambda n: (str(misses[n]).count("'attention = "), len(misses[n])))
    raise KvlabError(
        f"This model fits no Hugging Face family. The nearest, {nearest}, needs "
        f"{'; '.join(misses[nearest])}. Train with those settings, or use kvlab.save."
    )


def _logit_settings(config: Config) -> Settings:
    """Returns the settings that determine the logits, each in a canonical form."""
    variants = ["gqa" if x in ("mha", "mqa") else x for x in config.layer_variants]
    dense, moe = dense_layers(config), config.moe
    settings = io.flatten(io.to_dict(config)) | delta_sizes(config)
    settings |= {
        "attention": variants,
        "positions": config.position_kind,
        "max_positions": config.position_limit,
        "biases": sorted(set(config.biases)),
        "gqa.num_kv_heads": sorted(kv_heads(config)),
        "window_layers": list(config.windowed_layers),
        "mla.value_dim": config.mla.value_dim or config.head_dim,
    }
    if "gqa" in variants:
        settings["attention_scale"] = config.attention_scale or config.head_dim**-0.5
    if config.window_rope_base is None and config.rope_scaling.kind == "none":
        settings["window_rope_base"] = config.rope_base
    if moe.top_groups == moe.num_groups:
        settings |= {"moe.num_groups": 1, "moe.top_groups": 1}
    matters = {
        "gqa.": "gqa" in variants,
        "mla.": "mla" in variants,
        "delta.": "gdn" in variants or "kda" in variants,
        "moe.": len(dense) < config.num_layers,
        "window_size": bool(config.windowed_layers),
        "window_rope_base": bool(config.windowed_layers) and config.position_kind == "rope",
        "moe.limit": moe.activation == "clamped",
        "moe.alpha": moe.activation == "clamped",
        "mlp": bool(dense),
        "rope_": config.position_kind == "rope",
    }
    idle = [prefix for prefix, used in matters.items() if not used]
    idle += ["lrkv.", "train.", "data.", "sampling.", "dtype", "context", "moe.balance_weight"]
    kept = {key: x for key, x in settings.items() if not key.startswith(tuple(idle))}
    return kept | {"moe.dense_layers": dense}
