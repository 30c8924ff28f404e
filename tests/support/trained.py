"""Layers whose adapters make a difference."""

import jax
from flax import nnx

from tests.support.data import normal


def as_if_trained(layer, scale=0.3):
    """Gives each B, which starts at zero, random values. They stay where they lie."""
    for seed, (name, b) in enumerate(nnx.state(layer, nnx.LoRAParam).items()):
        if "lora_b" in name:
            values = normal(seed, b.shape, b.dtype, scale)
            if isinstance(sharding := b[...].sharding, jax.NamedSharding):
                values = jax.device_put(values, sharding)
            getattr(layer, name).set_value(values)
    return layer
