"""The layers in layers/. Between them they have every parameter and every packed layout."""

from pathlib import Path

import jax.numpy as jnp
from flax import nnx

import moe_jax
from tests.support.formats import FORMATS, name_of

FOLDER = Path(__file__).with_name("layers")
COLLECTIONS = {
    "params": nnx.Param,
    "router_state": moe_jax.SelectionBias,
    "quantized": moe_jax.Frozen,
}
# Neither size fills its last block, and H has more than one in every format.
SIZES = {"hidden_size": 136, "intermediate_size": 24, "num_experts": 2, "top_k": 2}
_EVERY_PARAMETER = {
    **dict.fromkeys(["use_bias", "use_router_bias", "use_selection_bias", "use_shared_gate"], True),
    "shared_intermediate_size": 8,
    "num_experts": 3,  # So that there is a choice for the bias to steer.
}
_OPTIONS = {
    "every_parameter": _EVERY_PARAMETER,
    "ungated": {"activation": "relu2", "use_bias": True},
    "int4_per_output": {"weight_format": moe_jax.WeightFormat("int4", group_size=None)},
    "fp8_static": {"weight_format": moe_jax.WeightFormat("fp8", input_scale=True)},
    **{name_of(each).replace("+", "_"): {"weight_format": each} for each in FORMATS},
}
SETTINGS = {name: SIZES | {"param_dtype": jnp.bfloat16} | own for name, own in _OPTIONS.items()}


def variables_of(layer):
    """An NNX layer's arrays, as Linen holds them."""
    states = {name: nnx.to_pure_dict(nnx.state(layer, kind)) for name, kind in COLLECTIONS.items()}
    return {name: state for name, state in states.items() if state}
