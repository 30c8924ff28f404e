"""The layer as a Flax Linen module."""

from moe_jax._layer.linen_module import MoE

__all__ = ["MoE"]
