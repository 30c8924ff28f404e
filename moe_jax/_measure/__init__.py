"""Timing and checking, for the tuner and the benchmarks."""
