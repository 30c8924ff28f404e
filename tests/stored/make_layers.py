"""Adds a file to layers/ for each case that has none. It never rewrites one: users hold its like.

JAX_PLATFORMS=cpu python -m tests.stored.make_layers
"""

import jax
import jax.numpy as jnp
from flax import nnx, serialization

import moe_jax
from tests.stored.cases import FOLDER, SETTINGS, inputs_for, variables_of
from tests.support.trained import as_if_trained


def record(settings):
    bias_init = jax.nn.initializers.normal(0.5)
    layer = moe_jax.MoE(**settings, backend="reference", bias_init=bias_init, rngs=nnx.Rngs(0))
    # A new layer's values of these have no effect, and so would not pin their meaning.
    as_if_trained(layer)
    if layer.use_selection_bias:
        layer.selection_bias[...] = jnp.array([-1.0, 0.0, 1.0])
    for name in "router_norm_scale", "expert_scale", "latent_norm_scale", "output_norm_scale":
        if (scale := getattr(layer, name)) is not None:
            scale[...] = jnp.linspace(0.5, 2, scale.size, dtype=scale.dtype)
    if layer.routing_table_size:
        layer.routing_table[...] = layer.routing_table[::-1]
    if layer.weight_format and layer.weight_format.input_scale:
        for matrix, scale in (layer.w_gate, 0.003), (layer.w_up, 0.02), (layer.w_down, 0.001):
            matrix.input_scale[...] = jnp.array([scale, 3 * scale])
    x = jax.random.normal(jax.random.key(1), (4, layer.hidden_size), jnp.float32)
    return {"variables": variables_of(layer), "x": x, "y": layer(x, **inputs_for(settings))}


if __name__ == "__main__":
    for name, settings in SETTINGS.items():
        if not (path := FOLDER / f"{name}.msgpack").exists():
            path.write_bytes(serialization.msgpack_serialize(record(settings)))
