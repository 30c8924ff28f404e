"""Loading a layer from a Hugging Face checkpoint."""

from moe_jax._checkpoints.load import list_moe_layers, load_layer

__all__ = ["list_moe_layers", "load_layer"]
