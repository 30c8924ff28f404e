"""The baselines: the same layer, built without moe-jax."""
