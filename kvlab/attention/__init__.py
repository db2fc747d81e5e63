"""Attention variants and cache formats, and the interfaces for writing new ones."""

from kvlab.attention import delta, grouped, lrkv, mla  # noqa: F401  (these register themselves)
from kvlab.attention.base import Attention, Context, register
from kvlab.attention.cache import SlotCache
from kvlab.attention.cache.formats import Format, register_format
from kvlab.attention.softmax import SoftmaxAttention
from kvlab.configs.attention import AttentionConfig
from kvlab.layers.linear import linear
from kvlab.layers.norms import rms_norm
from kvlab.layers.rope import rotate

__all__ = [
    "Attention",
    "AttentionConfig",
    "Context",
    "Format",
    "SlotCache",
    "SoftmaxAttention",
    "linear",
    "register",
    "register_format",
    "rms_norm",
    "rotate",
]
