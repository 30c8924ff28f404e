"""Benchmarks of moe-jax. Run one with `python -m benchmarks.layer --help`."""
