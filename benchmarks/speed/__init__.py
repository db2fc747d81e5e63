"""Benchmarks of a whole model's time and memory."""
