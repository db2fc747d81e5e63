"""Benchmarks of how each method changes a model's accuracy and predictions."""
