"""KV cache eviction policies, and the interface for writing a new one."""

from kvlab.retention.base import Policy, Rewrite, Slots, register
from kvlab.retention.by_name import make_policy
from kvlab.retention.policies.dynts import DynTS
from kvlab.retention.policies.expected_attention import ExpectedAttention
from kvlab.retention.policies.h2o import H2O
from kvlab.retention.policies.keydiff import KeyDiff
from kvlab.retention.policies.kvzip import KVzap, KVzip
from kvlab.retention.policies.learned import Learned
from kvlab.retention.policies.random import RandomEviction
from kvlab.retention.policies.rkv import RKV
from kvlab.retention.policies.snapkv import SnapKV
from kvlab.retention.policies.streaming import StreamingLLM
from kvlab.retention.policies.tova import TOVA
from kvlab.retention.two_caches import Retrieval, Speculative

__all__ = [
    "H2O",
    "RKV",
    "TOVA",
    "DynTS",
    "ExpectedAttention",
    "KVzap",
    "KVzip",
    "KeyDiff",
    "Learned",
    "Policy",
    "RandomEviction",
    "Retrieval",
    "Rewrite",
    "Slots",
    "SnapKV",
    "Speculative",
    "StreamingLLM",
    "make_policy",
    "register",
]
