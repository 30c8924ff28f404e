"""Loading layers from a Hugging Face checkpoint, and saving them into a copy of one."""

from moe_jax._checkpoints.load import list_moe_layers, load_layer, load_layers, load_settings
from moe_jax._checkpoints.peft.load import load_adapters
from moe_jax._checkpoints.peft.save import save_adapters
from moe_jax._checkpoints.save import save_layers

__all__ = [
    "list_moe_layers",
    "load_adapters",
    "load_layer",
    "load_layers",
    "load_settings",
    "save_adapters",
    "save_layers",
]
