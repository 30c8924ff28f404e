"""Loading a layer from a Hugging Face checkpoint."""

from moe_jax._checkpoints.load import load_layer

__all__ = ["load_layer"]
