"""Converts a trained model to an attention variant with a smaller KV cache."""
