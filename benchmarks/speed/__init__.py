"""Benchmarks of a whole model's latency, throughput and memory."""
