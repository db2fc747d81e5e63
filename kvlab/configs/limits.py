"""Upper limits on counts, as docs/files.md lists them.

The command line imports this at start-up, so it must not import JAX or pydantic.
"""

import re

from kvlab.errors import KvlabError, shown

_NAMES_BY_LIMIT = {
    2**10: ("num_layers", "seeds", "conv_width"),
    2**12: ("num_heads", "num_kv_heads", "num_key_heads", "num_value_heads"),
    2**16: (
        *("head_dim", "key_dim", "value_dim", "rope_dim", "latent", "query_latent"),
        *("key_rank", "value_rank", "num_experts", "num_groups", "pool", "num_processes"),
    ),
    2**20: (
        *("width", "mlp_width", "layer_mlp_widths", "shared_width"),
        *("batch_size", "samples", "epochs"),
    ),
    2**24: ("vocab_size", "max_new_tokens", "lengths"),
    # Positions and steps are int32, and a budget may be added to a prompt's length.
    2**30: (
        *("context", "max_positions", "original_context", "prefill_chunk", "steps"),
        *("budget", "sinks", "window", "interval", "expert_slots", "stop_tokens", "top_k"),
    ),
}
LIMITS = {name: limit for limit, names in _NAMES_BY_LIMIT.items() for name in names}
_DEFAULT_LIMIT = 2**63 - 1


def check_limit(name: str, count: float) -> None:
    """Refuses a count past its limit. `name` is an argument, a flag or a dotted setting."""
    if count > (limit := LIMITS.get(_limit_key(name), _DEFAULT_LIMIT)):
        raise KvlabError(f"{name} is {shown(count)}, and the limit is {limit:,}. Lower it.")


def has_limit(name: str) -> bool:
    """Returns whether a setting, flag or argument has a limit of its own."""
    return _limit_key(name) in LIMITS


def _limit_key(name: str) -> str:
    return name.rpartition(".")[2].lstrip("-").replace("-", "_")


def ambiguous_count(text: str) -> str | None:
    """Returns a message if a count has two readings, as 10.000 has. Otherwise returns None."""
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        return f"{text} may mean {text[:-4]} or {text[:-4]}000"
    return None
