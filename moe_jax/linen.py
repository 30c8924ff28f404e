"""The layer as a Flax Linen module."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax.typing import ArrayLike, DTypeLike

from moe_jax._activations import ActivationLike
from moe_jax._aux import Aux
from moe_jax._experts import Experts
from moe_jax._forward import Forward, Routes
from moe_jax._initializers import unbox
from moe_jax._layer import SelectionBias
from moe_jax._parallel.config import Parallel
from moe_jax._parameters import (
    DEFAULT_BIAS_INIT,
    DEFAULT_KERNEL_INIT,
    checked_metadata,
    experts_in,
    initial_selection_bias,
    parameters,
)
from moe_jax._quant.array import QuantizedArray, abstract_matrix
from moe_jax._quant.format import FormatLike, WeightFormat
from moe_jax._quant.variables import Frozen, metadata_of, stored_names
from moe_jax._rule import DEFAULT_RULE, RoutingRule
from moe_jax._settings import Settings

__all__ = ["MoE"]

# So that `nnx.bridge` turns these collections into the NNX module's variable types, and back.
for _collection, _kind in ("router_state", SelectionBias), ("quantized", Frozen):
    with contextlib.suppress(ValueError):  # Another library has the name.
        nnx.register_variable_name(_collection, _kind)


class MoE(nn.Module):
    """`moe_jax.MoE` for Linen, with the same settings, methods and parameter names.

    The selection bias is in the collection "router_state", and quantised weights are in
    "quantized". Of `param_metadata`, Linen can hold "out_sharding" and "mesh", which become an
    `nn.Partitioned`.

    >>> layer = MoE(hidden_size=16, intermediate_size=32, num_experts=4, top_k=2)
    >>> x = jnp.ones((5, 16))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (5, 16)
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    activation: ActivationLike = "swiglu"
    routing: RoutingRule = DEFAULT_RULE
    use_bias: bool = False
    use_router_bias: bool = False
    use_selection_bias: bool = False
    shared_intermediate_size: int = 0
    use_shared_gate: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    router_dtype: DTypeLike = jnp.float32
    weight_format: FormatLike | None = None
    backend: str = "auto"
    parallel: Parallel | None = None
    kernel_init: Initializer = DEFAULT_KERNEL_INIT
    down_init: Initializer | None = None
    router_init: Initializer = DEFAULT_KERNEL_INIT
    bias_init: Initializer = DEFAULT_BIAS_INIT
    param_metadata: Mapping[str, Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        Settings.of(self)  # Bad settings raise here rather than at the first call.
        if self.param_metadata is not None:  # Frozen, to keep the module hashable.
            self.param_metadata = nn.FrozenDict(checked_metadata(self.param_metadata))
        super().__post_init__()

    def setup(self) -> None:
        found = parameters(
            Settings.of(self),
            self.kernel_init,
            self.down_init,
            self.router_init,
            self.bias_init,
            self.param_metadata,
        )
        arrays: dict[str, Any] = {}
        for name, parameter in found.items():
            if parameter is not None:
                init = _partitioned(parameter.init, name, parameter.metadata)
                if parameter.format is None:
                    box = self.param(name, init, parameter.shape, self.param_dtype, unbox=False)
                    arrays[name] = self._unbox(box)
                else:
                    arrays[name] = self._quantized(name, init, parameter.shape, parameter.format)
        if self.use_selection_bias:
            arrays["selection_bias"] = self.variable(
                "router_state", "selection_bias", initial_selection_bias, Settings.of(self)
            ).value
        self._arrays = arrays

    @nn.nowrap
    def _unbox(self, box: Any) -> Any:
        # Linen's own way adds a sharding constraint, which Explicit and manual axes refuse.
        return nn.unbox(box) if self.parallel is None else unbox(box)

    @nn.nowrap
    def _quantized(
        self, name: str, init: Initializer, shape: tuple[int, ...], weight_format: WeightFormat
    ) -> QuantizedArray:
        def create() -> dict[str, Any]:
            return _fields(init(self.make_rng("params"), shape, self.param_dtype))

        boxes: Any = self.variable("quantized", name, create, unbox=False).value
        field_of = {stored: field for field, stored in stored_names(weight_format).items()}
        model = abstract_matrix(shape[1:], weight_format)
        if boxes.keys() != (expected := _fields(model).keys()):
            raise ValueError(
                f"For {weight_format}, {name} must hold {sorted(expected)}, "
                f"but it has {sorted(boxes)}."
            )
        fields = {field_of[stored]: self._unbox(box) for stored, box in boxes.items()}
        return dataclasses.replace(model, **fields)

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        return_aux: bool = False,
    ) -> jax.Array | tuple[jax.Array, Aux]:
        """See `moe_jax.MoE.__call__`."""
        return Forward(Settings.of(self), self._arrays)(x, mask, routes, return_aux)

    def route(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """See `moe_jax.MoE.route`."""
        return Forward(Settings.of(self), self._arrays).route(x, mask)

    @property
    def experts(self) -> Experts:
        """The routed experts of a bound module."""
        return experts_in(self._arrays)


def _partitioned(init: Initializer, name: str, metadata: Mapping[str, Any]) -> Initializer:
    if not metadata:
        return init
    if set(metadata) - {"mesh"} != {"out_sharding"}:
        raise ValueError(
            f"In Linen, param_metadata[{name!r}] takes 'out_sharding' and optionally 'mesh', "
            f"but got {sorted(metadata)}."
        )
    return nn.with_partitioning(init, tuple(metadata["out_sharding"]), metadata.get("mesh"))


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
