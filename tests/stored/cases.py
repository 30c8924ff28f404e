"""The layers in layers/. Between them they have every parameter and every packed layout."""

from pathlib import Path

import jax.numpy as jnp
from flax import nnx

import moe_jax
from tests.support.formats import FORMATS, OPTIONS, name_of

FOLDER = Path(__file__).with_name("layers")
COLLECTIONS = {
    "params": nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam)),
    "lora": nnx.LoRAParam,
    "router_state": moe_jax.SelectionBias,
    "routing_table": moe_jax.RoutingTable,
    "quantized": moe_jax.Frozen,
}
# Neither size fills its last block, and H has more than one in every format.
SIZES = {"hidden_size": 136, "intermediate_size": 24, "num_experts": 2, "top_k": 2}
_EVERY_PARAMETER = {
    **dict.fromkeys(["use_bias", "use_router_bias", "use_selection_bias", "use_shared_gate"], True),
    "shared_intermediate_size": 8,
    "num_experts": 3,  # So that there is a choice for the bias to steer.
}
_AROUND_THE_EXPERTS = {
    **dict.fromkeys(["use_router_norm", "use_expert_scale", "use_latent_norm"], True),
    **dict.fromkeys(["use_output_bias", "use_output_norm"], True),
    "latent_size": 8,
    "num_identity_experts": 1,
    "shared_intermediate_size": 8,
    "shared_activation": "relu2",
}
_OPTIONS = {
    "around_the_experts": _AROUND_THE_EXPERTS,
    "routing_table": {"routing_table_size": 5, "num_experts": 3, "intermediate_size": 8},
    "every_parameter": _EVERY_PARAMETER,
    "adapters": {
        "shared_intermediate_size": 8,
        "lora_rank": 2,
        "lora_alpha": 3,
        "lora_targets": "all",
    },
    "quantized_shared": {
        "shared_intermediate_size": 8,
        "weight_format": "nvfp4",
        "shared_weight_format": "fp8_block",
    },
    "ungated": {"activation": "relu2", "use_bias": True},
    "int4_per_output": {"weight_format": moe_jax.WeightFormat("int4", group_size=None)},
    "fp8_static": {"weight_format": moe_jax.WeightFormat("fp8", input_scale=True)},
    **{name_of(each).replace("+", "_"): {"weight_format": each} for each in FORMATS},
    **{name: {"weight_format": each} for name, each in OPTIONS.items()},
}
SETTINGS = {name: SIZES | {"param_dtype": jnp.bfloat16} | own for name, own in _OPTIONS.items()}


def inputs_for(settings):
    """What a call takes beside its four tokens."""
    return {"token_ids": jnp.array([4, 0, 2, 1])} if "routing_table_size" in settings else {}


def variables_of(layer):
    """An NNX layer's arrays, as Linen holds them."""
    states = {name: nnx.to_pure_dict(nnx.state(layer, kind)) for name, kind in COLLECTIONS.items()}
    return {name: state for name, state in states.items() if state}
