"""Decode attention: one query token per row against a compressed KV cache."""
