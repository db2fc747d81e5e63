"""From config.json to a config, and from a config to the family that it fits."""

from collections.abc import Mapping
from typing import Any

from kvlab.checkpoints.huggingface import grouped_families as grouped
from kvlab.checkpoints.huggingface import latent_families as latent
from kvlab.checkpoints.huggingface.family import Family, delta_sizes, dense_layers, kv_heads
from kvlab.checkpoints.huggingface.settings import Settings
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.errors import KvlabError

# Export takes the first that fits.
FAMILIES: dict[str, Family] = {
    family.model_type: family()
    for family in (
        *(grouped.Llama, grouped.Qwen2, grouped.Qwen3, grouped.GPT2, grouped.Mixtral),
        *(grouped.Qwen3MoE, grouped.GraniteMoE, grouped.Qwen3Next),
        *(latent.DeepSeekV2, latent.DeepSeekV3, latent.KimiLinear),
    )
}
_LONGEST_DEFAULT_CONTEXT = 1024
_FINE_TUNING = {"learning_rate": 5e-5, "muon_learning_rate": 5e-4, "batch_size": 8, "remat": True}


def family_of(stored: Mapping[str, Any]) -> Family:
    if (model_type := str(stored.get("model_type"))) not in FAMILIES:
        raise KvlabError(
            f"The architecture {model_type!r} is not supported. kvlab reads: {', '.join(FAMILIES)}."
        )
    if stored.get("quantization_config") or stored.get("quantization"):
        raise KvlabError(
            "Quantised weights (quantization_config) are not supported. Use a bf16 or float32 "
            "copy of the model."
        )
    return FAMILIES[model_type]


def read_config(stored: Mapping[str, Any]) -> Config:
    family = family_of(stored)
    try:
        settings = family.read(family.complete(stored))
        context = min(settings["max_positions"] or 1 << 30, _LONGEST_DEFAULT_CONTEXT)
        if len(settings.get("moe.dense_layers", ())) >= settings["num_layers"]:
            settings = {key: x for key, x in settings.items() if not key.startswith("moe.")}
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise KvlabError(f"A setting has the wrong type ({error}). Restore the file.") from error
    return io.from_dict(settings | {"context": context, "train": _FINE_TUNING})


def write_config(config: Config) -> tuple[Family, Settings]:
    """A family fits if what it writes reads back as the same function."""
    wanted, misses = _function_of(config), {}
    if foreign := set(wanted["attention"]) - {"gqa", "mla", "gdn", "kda"}:
        raise KvlabError(
            f"No Hugging Face family has {min(foreign)} attention. Use kvlab.save for this model."
        )
    for name, family in FAMILIES.items():
        try:
            found = _function_of(read_config(stored := family.write(config)))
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


def _function_of(config: Config) -> Settings:
    """The settings that decide the logits, each in one canonical form."""
    variants = ["gqa" if x in ("mha", "mqa") else x for x in config.layer_variants]
    dense, moe = dense_layers(config), config.moe
    settings = io.flatten(io.to_dict(config)) | delta_sizes(config)
    settings |= {
        "attention": variants,
        "positions": config.position_kind,
        "max_positions": config.position_limit,
        "biases": sorted(set(config.biases)),
        "gqa.num_kv_heads": sorted(kv_heads(config)),
        "mla.value_dim": config.mla.value_dim or config.head_dim,
    }
    if "gqa" in variants:
        settings["attention_scale"] = config.attention_scale or config.head_dim**-0.5
    if moe.top_groups == moe.num_groups:
        settings |= {"moe.num_groups": 1, "moe.top_groups": 1}
    matters = {
        "gqa.": "gqa" in variants,
        "mla.": "mla" in variants,
        "delta.": "gdn" in variants or "kda" in variants,
        "moe.": len(dense) < config.num_layers,
        "mlp": bool(dense),
        "rope_": config.position_kind == "rope",
    }
    idle = [prefix for prefix, used in matters.items() if not used]
    idle += ["lrkv.", "train.", "data.", "sampling.", "dtype", "context", "moe.balance_weight"]
    kept = {key: x for key, x in settings.items() if not key.startswith(tuple(idle))}
    return kept | {"moe.dense_layers": dense}
