"""Adds a file to layers/ for each case that has none. It never rewrites one: users hold its like.

JAX_PLATFORMS=cpu python -m tests.stored.make_layers
"""

import jax
import jax.numpy as jnp
from flax import nnx, serialization

import moe_jax
from tests.stored.cases import FOLDER, SETTINGS, variables_of


def record(settings):
    bias_init = jax.nn.initializers.normal(0.5)
    layer = moe_jax.MoE(**settings, backend="reference", bias_init=bias_init, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(1), (4, layer.hidden_size), jnp.float32)
    return {"variables": variables_of(layer), "x": x, "y": layer(x)}


if __name__ == "__main__":
    for name, settings in SETTINGS.items():
        if not (path := FOLDER / f"{name}.msgpack").exists():
            path.write_bytes(serialization.msgpack_serialize(record(settings)))
