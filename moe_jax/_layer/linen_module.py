"""The layer as a Flax Linen module."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import nnx
from flax.typing import Initializer

from moe_jax._experts.weights import prefix_of
from moe_jax._layer.initializers import unbox
from moe_jax._layer.methods import Layer
from moe_jax._layer.parameters import (
    ADAPTERS,
    adapter_axis_names,
    initial_state,
    parameters,
    state_shapes,
)
from moe_jax._layer.settings import FORMAT_SETTINGS, check_settings, documents_settings, held_format
from moe_jax._layer.variables import STATE, Frozen, metadata_of, stored_names
from moe_jax._quant.array import QuantizedArray, abstract_matrix
from moe_jax._quant.format import WeightFormat

# So that `nnx.bridge` turns these collections into the NNX module's variable types, and back.
for _kind, _collection in *STATE.values(), (Frozen, "quantized"), (nnx.LoRAParam, "lora"):
    with contextlib.suppress(ValueError):  # Another library has the name.
        nnx.register_variable_name(_collection, _kind)


@documents_settings
class MoE(Layer, nn.Module):
    """`moe_jax.MoE` for Linen, with the same settings, methods and parameter names.

    The selection bias is in the collection "router_state", a routing table in "routing_table",
    quantised weights in "quantized", and adapters in "lora". Of `param_metadata`, Linen can hold
    "out_sharding" and "mesh", which become an `nn.Partitioned`.

    >>> import jax.numpy as jnp
    >>> layer = MoE(hidden_size=16, intermediate_size=32, num_experts=4, top_k=2)
    >>> x = jnp.ones((5, 16))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (5, 16)
    """

    # Linen sets a module up only for the methods that its own class defines.
    __call__, route, experts = Layer.__call__, Layer.route, Layer.experts
    shared_experts = Layer.shared_experts

    def __post_init__(self) -> None:
        check_settings(self)  # Bad settings raise here rather than at the first call.
        if self.param_metadata is not None:  # Frozen, to keep the module hashable.
            self.param_metadata = nn.FrozenDict(self.param_metadata)
        super().__post_init__()

    def setup(self) -> None:
        arrays: dict[str, Any] = {}
        for name, parameter in parameters(self).items():
            if parameter is not None:
                init = _partitioned(parameter.init, name, parameter.metadata)
                if name in ADAPTERS:
                    arrays[name] = self._adapter(name, init, parameter.shape)
                    continue
                self._check_collection(name, parameter.format)
                if parameter.format is None:
                    box = self.param(name, init, parameter.shape, self.param_dtype, unbox=False)
                    arrays[name] = self._unbox(box)
                else:
                    arrays[name] = self._quantized(name, init, parameter.shape, parameter.format)
        for name, shape in state_shapes(self).items():
            if shape is not None:
                arrays[name] = self.variable(STATE[name][1], name, initial_state, self, name).value
        self._held = arrays

    @nn.nowrap
    def _check_collection(self, name: str, weight_format: WeightFormat | None) -> None:
        """Flax would say only that a variable is missing."""
        own, other = ("quantized", "params") if weight_format else ("params", "quantized")
        if self.has_variable(other, name) and not self.has_variable(own, name):
            raise ValueError(
                f"With {FORMAT_SETTINGS[prefix_of(name)]}={weight_format}, {name} belongs in the "
                f"collection {own!r}, but it is in {other!r}. Give the module the format that "
                "these variables have."
            )

    @nn.nowrap
    def _unbox(self, box: Any) -> Any:
        # Linen's own way adds a sharding constraint, which Explicit and manual axes refuse.
        return nn.unbox(box) if self.parallel is None else unbox(box)

    @nn.nowrap
    def _adapter(self, name: str, init: Initializer, shape: tuple[int, ...]) -> jax.Array:
        def create() -> Any:
            value = init(self.make_rng("params"), shape, self.lora_dtype)
            box = self._box_of(ADAPTERS[name])
            if self.parallel or isinstance(value, nn.Partitioned) or box is None:
                return value
            names = adapter_axis_names(name, box.names[: len(shape)], len(shape))
            return dataclasses.replace(box, value=value, names=names)

        return self._unbox(self.variable("lora", name, create, unbox=False).value)

    @nn.nowrap
    def _box_of(self, matrix: str) -> nn.Partitioned | None:
        """That of a matrix or of its codes, if it has one."""
        box: Any = self.get_variable("params", matrix)
        if box is None and (weight_format := held_format(self, matrix)):
            box = self.get_variable("quantized", matrix)[stored_names(weight_format)["codes"]]
        return box if isinstance(box, nn.Partitioned) else None

    @nn.nowrap
    def _quantized(
        self, name: str, init: Initializer, shape: tuple[int, ...], weight_format: WeightFormat
    ) -> QuantizedArray:
        def create() -> dict[str, Any]:
            return _fields(init(self.make_rng("params"), shape, self.param_dtype))

        boxes: Any = self.variable("quantized", name, create, unbox=False).value
        field_of = {stored: field for field, stored in stored_names(weight_format).items()}
        model = abstract_matrix(shape[-2:], weight_format)
        if boxes.keys() != (expected := _fields(model).keys()):
            raise ValueError(
                f"For {weight_format}, {name} must hold {sorted(expected)}, "
                f"but it has {sorted(boxes)}."
            )
        fields = {field_of[stored]: self._unbox(box) for stored, box in boxes.items()}
        return dataclasses.replace(model, **fields)

    @nn.nowrap
    def _arrays(self) -> dict[str, Any]:
        return self._held


def _partitioned(init: Initializer, name: str, metadata: Mapping[str, Any]) -> Initializer:
    if not metadata:
        return init
    if set(metadata) - {"mesh"} != {"out_sharding"}:
        raise ValueError(
            f"In Linen, param_metadata[{name!r}] takes 'out_sharding' and optionally 'mesh', "
            f"but got {sorted(metadata)}."
        )
    names, mesh = tuple(metadata["out_sharding"]), metadata.get("mesh")

    def boxed(*arguments: Any) -> Any:
        value: Any = init(*arguments)
        if isinstance(value, nn.Partitioned):  # It has the user's logical names.
            return value
        if logical := _logical_names(names):
            return nn.LogicallyPartitioned(value, logical, mesh)
        return nn.Partitioned(value, names, mesh)

    return boxed  # type: ignore[return-value]


def _logical_names(mesh_names: tuple[Any, ...]) -> tuple[str | None, ...] | None:
    """Those that the rules in force map to these, if any do. They would replicate other names."""
    rules = nn.get_logical_axis_rules()
    logical = {jax.P(axes): name for name, axes in reversed(rules) if axes}
    names = tuple(logical.get(jax.P(axes)) for axes in mesh_names)
    return names if any(names) and nn.logical_to_mesh_axes(names) == jax.P(*mesh_names) else None


def _fields(box: Any) -> dict[str, Any]:
    """A `QuantizedArray`'s arrays by stored name, each partitioned to match `box` if that is."""
    matrices = unbox(box)

    def partition(field: str, array: jax.Array) -> Any:
        if not isinstance(box, nn.Partitioned):
            return array
        names = metadata_of(field, array, {"out_sharding": box.names})["out_sharding"]
        return dataclasses.replace(box, value=array, names=names)

    return {
        stored: partition(field, array)
        for field, stored in stored_names(matrices.format).items()
        if (array := getattr(matrices, field)) is not None
    }
