"""Benchmarks of moe-jax. Run one with `moe-jax layer` or `python -m benchmarks.layer`.

Each of these imports only those after it: the commands, `_running`, `_peers`, `_problems`,
`_results`, `_flags`, `_values`. Of moe_jax's private modules, they import only `instruments`.
"""
