"""Reads methods such as `learned+int8`."""

from kvlab.configs.cache_dtypes import cache_dtype_names, check_cache_dtype
from kvlab.configs.fields import setting_names
from kvlab.retention import Policy, make_policy
from kvlab.retention.base import POLICIES


def parse_method(
    method: str, budget: int, predictor: str | None
) -> tuple[Policy | None, str | None]:
    """Returns the policy and the cache dtype of POLICY, DTYPE or POLICY+DTYPE."""
    if method in cache_dtype_names():
        return None, method
    name, plus, dtype = method.rpartition("+") if "+" in method else (method, "", "")
    kind = name.partition(":")[0]
    takes_one = kind in POLICIES and "predictor" in setting_names(POLICIES[kind])
    settings = {"predictor": predictor} if takes_one and "predictor=" not in name else {}
    return make_policy(name, budget=budget, **settings), check_cache_dtype(dtype if plus else None)
