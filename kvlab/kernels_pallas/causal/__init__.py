"""Causal softmax attention for training and prefill."""
