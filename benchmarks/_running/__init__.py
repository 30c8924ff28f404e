"""Checks and times each implementation of each problem."""
