"""SHIM"""

from kvlab.inference.requests import CacheUsage as CacheUsage
