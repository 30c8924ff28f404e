"""The layer as a Flax NNX module."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax._layer.forward import Layer
from moe_jax._layer.initializers import unbox
from moe_jax._layer.parameters import NAMES, initial_state, parameters, state_shapes
from moe_jax._layer.settings import ONLY_TO_BUILD, documents_settings
from moe_jax._layer.variables import STATE, QuantizedWeight
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.format import resolve_format

_ARRAYS = jax.Array, np.ndarray, QuantizedArray


@documents_settings
@dataclasses.dataclass(eq=False, repr=False)
class MoE(Layer, nnx.Module):
    """A Mixture-of-Experts layer: a router, its experts, and optionally a shared expert.

    It also needs `rngs`, the source of the "params" keys.

    >>> import jax.numpy as jnp
    >>> layer = MoE(hidden_size=16, intermediate_size=32, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> y, aux = layer(jnp.ones((3, 5, 16)), return_aux=True)
    >>> y.shape, aux.tokens_per_expert.sum().item()
    ((3, 5, 16), 30)

    """

    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but got {rngs!r}.")
        self.weight_format = resolve_format(self.weight_format)
        for name, parameter in parameters(self).items():
            if parameter is None:
                setattr(self, name, nnx.data(None))
                continue
            value: Any = parameter.init(rngs.params(), parameter.shape, self.param_dtype)
            metadata = parameter.metadata
            if isinstance(value, nnx.VariableMetadata):
                stated = {key: entry for key, entry in value.metadata.items() if entry is not None}
                value, metadata = value.raw_value, {**metadata, **stated}
            if parameter.format is None:
                setattr(self, name, nnx.Param(value, **metadata))
            else:
                setattr(self, name, QuantizedWeight(unbox(value), metadata))
        self.selection_bias = nnx.data(self._new_state("selection_bias"))
        self.routing_table = nnx.data(self._new_state("routing_table"))
        # Layers with the same settings must have equal graphs, and two closures are never equal.
        for name in ONLY_TO_BUILD:
            delattr(self, name)

    def _new_state(self, name: str) -> Any:
        kind, _ = STATE[name]
        return kind(initial_state(self, name)) if state_shapes(self)[name] else None

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        if isinstance(held, nnx.Variable | QuantizedWeight) and isinstance(value, _ARRAYS):
            raise TypeError(
                f"Assigning an array would take {name} out of the layer's variables, where "
                f"optimisers and checkpoints look. Write layer.{name}[...] = value."
            )
        super().__setattr__(name, value)

    def _arrays(self) -> dict[str, Any]:
        members = {name: getattr(self, name) for name in NAMES}
        return {
            name: member.get_value()
            if isinstance(member, nnx.Variable | QuantizedWeight)
            else member
            for name, member in members.items()
            if member is not None
        }
