"""The names of the KV cache's storage formats, which can be checked before JAX is imported."""

from typing import Any

from kvlab.configs.registry import Registry, users_source
from kvlab.errors import KvlabError, shown
from kvlab.io.files import digest

CACHE_DTYPES = ("int8", "k8v4", "int4", "lean4", "lean3")  # the built-in quantised ones
UNQUANTISED = "bfloat16"  # the cache of a bf16 model, for one that computes in float32
FORMATS = Registry[Any]("cache format")  # which `kvlab.attention.register_format` fills


def cache_dtype_names() -> list[str]:
    """Returns the names of the built-in formats, and of those that a user has registered."""
    return [*dict.fromkeys([*CACHE_DTYPES, UNQUANTISED, *FORMATS])]


def check_cache_dtype(cache_dtype: str | None) -> str | None:
    """Returns the name, and refuses one that is neither a cache dtype nor None."""
    known = cache_dtype_names()
    if cache_dtype is None or (isinstance(cache_dtype, str) and cache_dtype in known):
        return cache_dtype
    raise KvlabError(
        f"Unknown cache dtype {shown(cache_dtype)}. Choose from {', '.join(known)}, or "
        "leave it out to keep the model's dtype. A format of your own needs its --plugin."
    )


def cache_dtype_identity(cache_dtype: str | None) -> str | None:
    """Returns a name for saved results, which changes when a user's format is edited."""
    source = users_source(FORMATS[cache_dtype]) if cache_dtype and cache_dtype in FORMATS else []
    return f"{cache_dtype}-{digest(source)}" if source else cache_dtype
