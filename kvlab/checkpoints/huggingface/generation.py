"""Translates between a Hugging Face generation_config.json and kvlab's sampling settings."""

import json
from collections.abc import Mapping
from typing import Any

from kvlab.checkpoints.huggingface.settings import Settings
from kvlab.configs.config import Config

_APPLIED = ("min_p", "suppress_tokens", "begin_suppress_tokens", "min_new_tokens", "stop_strings")
# Settings that change the output and that kvlab lacks, each with the value that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty")),
    **dict.fromkeys(("top_h", "constraints", "dola_layers", "watermarking_config", "max_time")),
    # Inference servers have these, and transformers does not.
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("logit_bias", "stop", "stop_token_ids")),
}


def read_sampling(hub: Mapping[str, Any], generation: Mapping[str, Any] | None) -> Settings:
    """Returns sampling defaults from generation_config.json or, without one, from config.json."""
    given = hub if generation is None else generation
    stated = {key: value for key, value in given.items() if value is not None}
    stated |= {"top_k": 0} if stated.get("top_k") == -1 else {}
    stops = _as_list(stated.get("eos_token_id", hub.get("eos_token_id")))
    settings = {key: stated[key] for key in ("repetition_penalty", *_APPLIED) if key in stated}
    settings["stop_tokens"] = [token for token in stops if token not in (None, -1)]
    settings["stop_strings"] = _as_list(stated.get("stop_strings", []))
    settings["unsupported"] = [
        f"{key}={json.dumps(stated[key])}"
        for key, off in _UNSUPPORTED.items()
        if stated.get(key, off) not in (off, [], {})
    ]
    if stated.get("do_sample"):
        defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # those of transformers
        settings |= {key: stated.get(key, value) for key, value in defaults.items()}
    return settings


def write_sampling(config: Config, stop_tokens: list[int]) -> Settings:
    """Returns the content of generation_config.json."""
    sampling = config.sampling
    stored: Settings = {
        "eos_token_id": stop_tokens or None,
        "repetition_penalty": sampling.repetition_penalty,
    }
    stored |= {key: value for key in _APPLIED if (value := getattr(sampling, key))}
    stored |= {key: json.loads(x) for key, x in (x.split("=", 1) for x in sampling.unsupported)}
    if sampling.temperature:
        stored |= {key: getattr(sampling, key) for key in ("temperature", "top_k", "top_p")}
        stored["do_sample"] = True
    return stored


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
