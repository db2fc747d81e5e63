"""The names that `attention` may take, and the layers that each stands for."""

import re

from kvlab.errors import KvlabError, unknown

HYBRIDS = {"gdn-h": ("gdn", "mla"), "kimi-linear": ("kda", "mla")}
_HYBRID_PERIOD = 4

_variants = {"mha", "mqa", "gqa", "mla", "lrkv", "gdn", "kda"}


def declare(name: str) -> None:
    """Allows a variant's name in configs. It is also used for folders, so it must be plain."""
    if name in HYBRIDS or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise KvlabError(
            f"Cannot call a variant {name!r}. Use lower-case letters, digits, - and _, "
            f"and none of {', '.join(HYBRIDS)}."
        )
    _variants.add(name)


def layer_variants(attention: str | tuple[str, ...], num_layers: int) -> tuple[str, ...]:
    """Expands a variant, a named hybrid or a repeating pattern into each layer's variant."""
    if isinstance(attention, str) and attention in HYBRIDS:
        linear, full = HYBRIDS[attention]
        return tuple(
            full if layer % _HYBRID_PERIOD == 0 or layer == num_layers else linear
            for layer in range(1, num_layers + 1)
        )
    pattern = (attention,) if isinstance(attention, str) else attention
    for name in pattern:
        if name not in _variants:
            known = _variants.union(HYBRIDS) if isinstance(attention, str) else _variants
            raise KvlabError(
                f"{unknown('attention', name, known)} "
                "For a variant of your own, import its module first, or pass --plugin MODULE."
            )
    if not pattern or num_layers % len(pattern):
        raise KvlabError(
            f"The attention pattern has {len(pattern)} entries, which does not divide "
            f"num_layers = {num_layers}. List every layer, or a period that divides them."
        )
    return pattern * (num_layers // len(pattern))
