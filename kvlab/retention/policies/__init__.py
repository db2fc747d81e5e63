"""The built-in eviction policies and their helpers."""
