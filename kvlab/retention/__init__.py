"""KV cache eviction policies, and the interface for writing a new one."""

from kvlab.retention.base import Policy, Slots, register
from kvlab.retention.by_name import make_policy
from kvlab.retention.policies.dynts import DynTS
from kvlab.retention.policies.h2o import H2O
from kvlab.retention.policies.rkv import RKV
from kvlab.retention.policies.snapkv import SnapKV
from kvlab.retention.policies.streaming import StreamingLLM

__all__ = [
    "H2O",
    "RKV",
    "DynTS",
    "Policy",
    "Slots",
    "SnapKV",
    "StreamingLLM",
    "make_policy",
    "register",
]
