"""Measurements of accuracy and speed. `python -m benchmarks` runs them."""
