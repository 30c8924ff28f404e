"""A fast Mixture-of-Experts layer for JAX and Flax."""

from moe_jax import linen, tuning
from moe_jax._checkpoints import (
    list_moe_layers,
    load_adapters,
    load_layer,
    load_layers,
    load_settings,
    save_adapters,
    save_layers,
)
from moe_jax._experts.activations import ClampedSwiGLU, SoftcappedSwiGLU
from moe_jax._experts.weights import Experts
from moe_jax._layer.accumulate import accumulate
from moe_jax._layer.adapters import add_lora, merge_lora
from moe_jax._layer.convert import dequantize, quantize
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.variables import Frozen, RoutingTable, SelectionBias
from moe_jax._ops.apply_experts import apply_experts
from moe_jax._ops.grouped_matmul import grouped_matmul, grouped_matmul_general
from moe_jax._ops.route import route
from moe_jax._parallel.config import Parallel
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.format import WeightFormat
from moe_jax._routing.balancing import Aux, update_selection_bias
from moe_jax._routing.rule import RoutingRule

__version__ = "0.2.0"

__all__ = [
    "Aux",
    "ClampedSwiGLU",
    "Experts",
    "Frozen",
    "MoE",
    "Parallel",
    "QuantizedArray",
    "RoutingRule",
    "RoutingTable",
    "SelectionBias",
    "SoftcappedSwiGLU",
    "WeightFormat",
    "accumulate",
    "add_lora",
    "apply_experts",
    "dequantize",
    "grouped_matmul",
    "grouped_matmul_general",
    "linen",
    "list_moe_layers",
    "load_adapters",
    "load_layer",
    "load_layers",
    "load_settings",
    "merge_lora",
    "quantize",
    "route",
    "save_adapters",
    "save_layers",
    "tuning",
    "update_selection_bias",
]
