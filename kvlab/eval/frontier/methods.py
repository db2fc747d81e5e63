"""Reads methods such as `mla+h2o+int8`, which join a conversion, a policy and a cache dtype."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvlab.compression.methods import METHODS as CONVERSIONS
from kvlab.configs.cache_dtypes import cache_dtype_names
from kvlab.errors import KvlabError, shown, unknown
from kvlab.retention import Learned
from kvlab.retention.base import POLICIES
from kvlab.retention.by_name import must_keep_prompt, parse_policy, split_policies
from kvlab.retention.two_caches import TwoCachePolicy

_PLUS_BEFORE_A_NAME = re.compile(r"\+(?!\d)")  # not that of 1e+3
_AT_A_RATIO = re.compile(r"(?P<method>.+)@(?P<ratio>\d{1,9}(\.\d+)?)")
_CONVERSION_SETTING = r"cache[-_]ratio=(?P<ratio>0?\.\d*[1-9]\d*)|steps=(?P<steps>\d{1,9})"
_RATIO_WITH_POLICY = 0.5  # a conversion's default cache ratio, when eviction saves the rest
_RETRIEVAL = "retrieval:full_cache_dtype=int8+lean3"
_DEFAULTS = {  # by the ratio below which they are tried
    3: ("int8", "int4"),
    6: ("int8", "learned+int8"),
    12: ("learned+lean4",),
    24: ("learned+lean4", "kvzip+lean4"),
    48: ("learned+lean4", _RETRIEVAL),
    80: ("learned:sinks=1,window=16+lean3", _RETRIEVAL),
    math.inf: ("learned:sinks=1+lean3", _RETRIEVAL),  # whose budget may not hold that window
}


@dataclass(frozen=True)
class Method:
    """A way to shrink the KV cache, whose size may still be open."""

    name: str
    conversion: str | None = None
    cache_ratio: float | None = None  # of the conversion; None: solved for each ratio
    policy: str | None = None  # as --policy takes it, with any settings
    cache_dtype: str | None = None
    steps: int = 0  # of distillation, after the conversion
    ratio: float | None = None  # to score it at; None: at each of the frontier's

    @property
    def needs_scorer(self) -> bool:
        name, settings = parse_policy(self.policy or "full")
        return issubclass(POLICIES.get(name, object), Learned) and "predictor" not in settings

    @property
    def has_one_size(self) -> bool:
        return self.policy is None and (self.conversion is None or self.cache_ratio is not None)


def parse_method(text: str) -> Method:
    if sized := _AT_A_RATIO.fullmatch(text):
        method = replace(parse_method(sized["method"]), ratio=float(sized["ratio"]))
        if method.has_one_size or float(sized["ratio"]) < 1:
            raise KvlabError(
                f"In {shown(text)}, @ must give a ratio of 1 or more to a method whose size is "
                "open, as in h2o+int8@16."
            )
        return method
    parts: dict[str, str] = {}
    for part in map(str.strip, _PLUS_BEFORE_A_NAME.split(text)):
        if (kind := _kind_of(part)) in parts:
            raise KvlabError(
                f"The method {shown(text)} has more than one {kind}. Join at most a conversion, a "
                "policy and a cache dtype with +, and separate methods with commas."
            )
        parts[kind] = part
    if (policy := parts.get("policy")) and "budget" in parse_policy(policy)[1]:
        raise KvlabError(f"The budget of {shown(text)} follows from --ratios. Leave it out.")
    if policy and _keeps_full_cache_on_device(policy):
        raise KvlabError(
            f"{shown(text)} keeps the full cache on the device, so it is no smaller. Give it the "
            "setting full_cache=host."
        )
    conversion, colon, setting = parts.get("conversion", "").partition(":")
    ratio, steps = _conversion_settings(conversion, setting) if colon else (None, 0)
    ratio = ratio or (_RATIO_WITH_POLICY if conversion and policy else None)
    return Method(text, conversion or None, ratio, policy, parts.get("cache dtype"), steps)


def parse_methods(given: str | Iterable[str]) -> list[Method]:
    """Reads the methods to compare. If one policy keeps the prompt by default, all then do."""
    texts = split_policies(given) if isinstance(given, str) else given
    names = dict.fromkeys(map(str, texts)) if isinstance(texts, Iterable) else {}
    if not (methods := [parse_method(name) for name in names if name != "full"]):
        raise KvlabError("There is no method to score. Give some, such as int8 and h2o+int8.")
    written = {index: parse_policy(x.policy) for index, x in enumerate(methods) if x.policy}
    stated = {i: (POLICIES[name], x.get("keep_prompt")) for i, (name, x) in written.items()}
    for index, (_, settings) in written.items():
        if must_keep_prompt(stated[index], [*stated.values()]):
            policy = f"{methods[index].policy}{',' if settings else ':'}keep_prompt=true"
            methods[index] = replace(methods[index], policy=policy)
    return methods


def default_methods(ratio: float, smallest: str) -> list[Method]:
    """Returns the few methods that can win at a ratio. `smallest` is the leanest usable dtype."""
    names = next(x for limit, x in _DEFAULTS.items() if ratio < limit)
    return [parse_method(x.replace("lean3", smallest)) for x in names]


def _keeps_full_cache_on_device(policy: str) -> bool:
    name, settings = parse_policy(policy)
    kind = POLICIES[name]
    return (
        issubclass(kind, TwoCachePolicy) and settings.get("full_cache", kind.full_cache) != "host"
    )


def _kind_of(part: str) -> str:
    name = part.partition(":")[0]
    if part in (dtypes := cache_dtype_names()):
        return "cache dtype"
    if name in CONVERSIONS:
        return "conversion"
    if name in POLICIES or part in POLICIES:
        return "policy"
    raise KvlabError(unknown("method", part[:80], [*CONVERSIONS, *POLICIES, *dtypes]))


def _conversion_settings(conversion: str, text: str) -> tuple[float | None, int]:
    """Returns the cache ratio, if it is fixed, and the steps of distillation."""
    settings = [re.fullmatch(_CONVERSION_SETTING, x.strip()) for x in text.split(",")]
    given = {key: x for y in settings if y for key, x in y.groupdict().items() if x}
    if len(given) < len(settings):
        raise KvlabError(
            "A conversion takes a cache ratio between 0 and 1, and steps of distillation, as in "
            f"{conversion}:cache_ratio=0.5,steps=100, not {shown(text)}."
        )
    return float(given["ratio"]) if "ratio" in given else None, int(given.get("steps", 0))
