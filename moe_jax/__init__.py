"""A fast Mixture-of-Experts layer for JAX and Flax."""

from moe_jax import linen, tuning
from moe_jax._activations import ClampedSwiGLU
from moe_jax._apply import apply_experts
from moe_jax._aux import Aux
from moe_jax._balance import update_selection_bias
from moe_jax._checkpoints import list_moe_layers, load_layer
from moe_jax._experts import Experts
from moe_jax._grouped_matmul import grouped_matmul
from moe_jax._layer import MoE, SelectionBias
from moe_jax._parallel.config import Parallel
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.convert import dequantize, quantize
from moe_jax._quant.format import WeightFormat
from moe_jax._quant.variables import Frozen
from moe_jax._route import route
from moe_jax._rule import RoutingRule

__all__ = [
    "Aux",
    "ClampedSwiGLU",
    "Experts",
    "Frozen",
    "MoE",
    "Parallel",
    "QuantizedArray",
    "RoutingRule",
    "SelectionBias",
    "WeightFormat",
    "apply_experts",
    "dequantize",
    "grouped_matmul",
    "linen",
    "list_moe_layers",
    "load_layer",
    "quantize",
    "route",
    "tuning",
    "update_selection_bias",
]
