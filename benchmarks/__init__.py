"""Benchmarks, one module a topic. `python -m benchmarks` runs them."""
