"""How each model family stores its MoE layers. A new family is one entry in `FAMILIES`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moe_jax._checkpoints.config import Config
from moe_jax._rule import RoutingRule

# From transformers' `hidden_act`. Its plain "gelu" is the erf form, which "geglu" is not.
GATED_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu",
    "gelu_new": "geglu",
}


@dataclasses.dataclass(frozen=True)
class Matrices:
    """A tensor in PyTorch's [..., out, in] order, holding parameters one after another in `out`.

    Attributes:
      parameters: The attributes of `MoE` that it fills, all of one shape.
      names: What it may be called within the block: the original name, then transformers 5's.
    """

    parameters: tuple[str, ...]
    names: tuple[str, ...]

    def stored_shape(self, parameter_shape: tuple[int, ...]) -> tuple[int, ...]:
        *stack, inputs, outputs = parameter_shape
        return (*stack, len(self.parameters) * outputs, inputs)

    def split(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(tensor.swapaxes(-1, -2), len(self.parameters), axis=-1)
        return dict(zip(self.parameters, parts, strict=True))


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
      block: The name of the MoE block within a decoder layer.
      tensors: The block's tensors. Between them they fill every parameter.
      settings: Gives `MoE`'s arguments.
    """

    block: str
    tensors: tuple[Matrices, ...]
    settings: Callable[[Config], Mapping[str, Any]]

    def spellings(self, tensor: Matrices, layer: int) -> list[str]:
        # A model saved without its language-model head has no "model." in its names.
        return [
            f"{root}layers.{layer}.{self.block}.{name}"
            for root in ("model.", "")
            for name in tensor.names
        ]


FAMILIES = {
    "granitemoe": Family(
        block="block_sparse_moe",
        tensors=(
            Matrices(("w_router",), ("router.layer.weight", "router.weight")),
            Matrices(("w_gate", "w_up"), ("input_linear.weight", "experts.gate_up_proj")),
            Matrices(("w_down",), ("output_linear.weight", "experts.down_proj")),
        ),
        settings=lambda config: {
            "hidden_size": config.count("hidden_size"),
            "intermediate_size": config.count("intermediate_size"),
            "num_experts": config.count("num_local_experts"),
            "top_k": config.count("num_experts_per_tok"),
            "activation": config.choice("hidden_act", GATED_ACTIVATIONS),
            # A softmax over the chosen k equals a softmax over all, normalised over the k.
            "routing": RoutingRule("softmax", normalize=True),
        },
    ),
}
