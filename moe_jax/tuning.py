"""Finds the fastest tactics for your own shapes, and keeps them in a table. See docs/tuning.md."""

from moe_jax._tuning.bucket import Outcome
from moe_jax._tuning.lookup import BUCKETS, default_path, use_table
from moe_jax._tuning.tuner import tune

__all__ = ["BUCKETS", "Outcome", "default_path", "tune", "use_table"]
