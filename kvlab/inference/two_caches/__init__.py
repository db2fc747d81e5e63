"""Decoding under the policies that keep the full KV cache, and choose a small one from it."""
