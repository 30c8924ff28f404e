"""The layer as a Flax NNX module."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from moe_jax._layer.initializers import unbox
from moe_jax._layer.methods import Layer
from moe_jax._layer.parameters import (
    ADAPTERS,
    NAMES,
    Parameter,
    adapter_axis_names,
    initial_state,
    parameters,
    state_shapes,
)
from moe_jax._layer.settings import FORMAT_SETTINGS, ONLY_TO_BUILD, documents_settings
from moe_jax._layer.variables import STATE, QuantizedWeight
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.format import resolve_format

_ARRAYS = jax.Array, np.ndarray, QuantizedArray
_ADAPTER_STREAM = 2**30  # Beyond the keys that splitting among the experts gives.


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
        for name in *FORMAT_SETTINGS.values(), "compute_format":
            setattr(self, name, resolve_format(getattr(self, name)))
        for name, parameter in parameters(self).items():
            if parameter is None or name in ADAPTERS:
                setattr(self, name, nnx.data(None))
                continue
            value: Any = parameter.init(key := rngs.params(), parameter.shape, self.param_dtype)
            metadata = parameter.metadata
            if isinstance(value, nnx.VariableMetadata):
                stated = {k: entry for k, entry in value.metadata.items() if entry is not None}
                value, metadata = value.raw_value, {**metadata, **stated}
            if parameter.format is None:
                setattr(self, name, nnx.Param(value, **metadata))
            else:
                setattr(self, name, QuantizedWeight(unbox(value), metadata))
        self.selection_bias = nnx.data(self._new_state("selection_bias"))
        self.routing_table = nnx.data(self._new_state("routing_table"))
        if self.lora_rank:  # With no key of their own, so that later modules keep theirs.
            create_adapters(self, jax.random.fold_in(key, _ADAPTER_STREAM))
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


def create_adapters(layer: MoE, key: jax.Array) -> None:
    """Those that the settings call for. `layer` may be a stack of layers, as `nnx.vmap` makes."""
    stack, found = layer._arrays()["w_router"].shape[:-2], parameters(layer)
    for index, (name, matrix) in enumerate(ADAPTERS.items()):
        if (parameter := found[name]) is None:
            continue
        draw: Any = functools.partial(_draw, parameter, layer.lora_dtype)
        keys, metadata = jax.random.fold_in(key, index), dict(parameter.metadata)
        if stack:
            keys = jax.random.split(keys, stack)
            for _ in stack:
                draw = jax.vmap(draw)
        of_matrix = getattr(layer, matrix).get_metadata()
        if (names := of_matrix.get("out_sharding")) and "out_sharding" in metadata:
            stack_names = names[: -len(parameter.shape)]
            metadata["out_sharding"] = (*stack_names, *metadata["out_sharding"])
        elif names:
            own = adapter_axis_names(name, names, len(stack + parameter.shape))
            placement = {k: of_matrix[k] for k in ("mesh", "sharding_rules") if k in of_matrix}
            metadata = placement | {"out_sharding": own} | metadata
        setattr(layer, name, nnx.data(nnx.LoRAParam(draw(keys), **metadata)))


def _draw(parameter: Parameter, dtype: DTypeLike, key: jax.Array) -> jax.Array:
    return parameter.init(key, parameter.shape, dtype)
