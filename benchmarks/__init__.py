"""The benchmarks behind the numbers and figures in the docs. Each runs with `python -m`."""
