"""The names of the quantised KV cache types, which can be checked before JAX is imported."""

from kvlab.configs.limits import shown
from kvlab.errors import KvlabError

CACHE_DTYPES = ("int8", "k8v4", "int4")
UNQUANTISED = "bfloat16"  # the cache of a bf16 model, for one that computes in float32


def check_cache_dtype(cache_dtype: str | None) -> str | None:
    """Returns the name, and refuses one that is neither a cache dtype nor None."""
    known = (*CACHE_DTYPES, UNQUANTISED)
    if cache_dtype is None or (isinstance(cache_dtype, str) and cache_dtype in known):
        return cache_dtype
    raise KvlabError(
        f"Unknown cache dtype {shown(cache_dtype)}. Choose from {', '.join(known)}, or "
        "leave it out to keep the model's dtype."
    )
