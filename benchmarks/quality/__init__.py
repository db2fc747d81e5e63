"""Benchmarks of what a method does to a model's outputs."""
