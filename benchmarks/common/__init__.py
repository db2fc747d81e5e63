"""Timing, result files and plots that several benchmarks share."""
