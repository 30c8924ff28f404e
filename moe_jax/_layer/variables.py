"""The layer's variables that are not trained: the router's state, and quantised weights."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax._base import checks
from moe_jax._quant.array import (
    ARRAY_FIELDS,
    QuantizedArray,
    check_range,
    checked_matrix,
    format_of,
)
from moe_jax._quant.format import WeightFormat
from moe_jax._quant.schemes import SCHEMES

_CODES = "_codes"
# Two formats' arrays may differ only in their names, which `nnx.merge` ignores, so codes carry a
# mark. It has the form of an empty hook: with any other metadata, Flax's bridge to Linen would
# store the codes in a box.
_MARKS = {name: f"{name}_hooks" for name in SCHEMES}


class SelectionBias(nnx.Variable[jax.Array]):
    """The router's float32 selection bias. It is no `nnx.Param`, so optimisers leave it alone."""

    def __setitem__(self, key: Any, value: Any) -> None:
        # A model that was cast to 16 bits as a whole would round every small update away.
        if (bias := self.get_value()).dtype != jnp.float32:
            self.set_value(jnp.asarray(bias, jnp.float32))
        super().__setitem__(key, value)


class RoutingTable(nnx.Variable[jax.Array]):
    """int32 [token ids, k]: each token's experts. It is no `nnx.Param`, so it is not trained."""


# By the name of an array that is not trained: its type in NNX, and its collection in Linen.
STATE = {
    "selection_bias": (SelectionBias, "router_state"),
    "routing_table": (RoutingTable, "routing_table"),
}


class Frozen(nnx.Variable[jax.Array]):
    """One array of a quantised weight. It is no `nnx.Param`, so it gets no gradient."""


class QuantizedWeight(nnx.Module):
    """Holds a `QuantizedArray` as one variable per array, so that each has its own sharding."""

    def __init__(self, value: QuantizedArray, metadata: Mapping[str, Any]) -> None:
        """`metadata` describes the matrices that `value` stands for."""
        self.format, self.padding = value.format, value.padding
        for field, name in stored_names(value.format).items():
            array = getattr(value, field)
            own = None if array is None else Frozen(array, **metadata_of(field, array, metadata))
            if own is not None and field == "codes":
                own.set_metadata(_MARKS[value.format.name], ())
            setattr(self, name, nnx.data(own))

    def __getitem__(self, key: EllipsisType) -> QuantizedArray:
        """`layer.w_up[...]` reads the value, as it does a parameter's."""
        if key is not ...:
            raise TypeError(f"A quantised weight is taken whole, with [...], not with [{key!r}].")
        return self.get_value()

    def __setitem__(self, key: EllipsisType, value: QuantizedArray) -> None:
        """`layer.w_up[...] = quantize(w, layer.weight_format)` replaces it."""
        held = self[key]
        if (found := format_of(value)) != self.format:
            raise ValueError(
                f"This weight takes a QuantizedArray in {self.format}, but got "
                f"{found or f'a value of type {type(value).__name__}'}. "
                "Use moe_jax.quantize(w, layer.weight_format), or layer.shared_weight_format."
            )
        checked = checked_matrix("The new weight", value)
        checks.shape("The new weight", checked, held.shape, "that of the old one")
        check_range("The new weight", value)
        for field, name in stored_names(self.format).items():
            if (variable := getattr(self, name)) is not None:
                array, old = getattr(checked, field), variable.get_value()
                if isinstance(getattr(old, "sharding", None), jax.NamedSharding):
                    array = jax.device_put(array, old.sharding)
                variable.set_value(array)

    def get_value(self) -> QuantizedArray:
        names = stored_names(self.format).values()
        # `nnx.update` adds the arrays that it does not know, and overwrites the scales.
        foreign = [name for name in vars(self) if name.endswith(_CODES) and name not in names]
        marks = self._codes().get_metadata()
        foreign += [
            name + _CODES for name in _MARKS if _MARKS[name] in marks and name != self.format.name
        ]
        if foreign:
            raise ValueError(
                f"A weight in {self.format} was given {foreign[0]}, of another format. "
                "Build the layer again, with the checkpoint's weight_format."
            )
        members = (getattr(self, name) for name in names)
        arrays: list[Any] = [None if member is None else member.get_value() for member in members]
        return QuantizedArray(*arrays, format=self.format, padding=self.padding)

    def get_metadata(self) -> dict[str, Any]:
        """The metadata of the matrices, as the constructor took it."""
        metadata = {
            k: v for k, v in self._codes().get_metadata().items() if k not in _MARKS.values()
        }
        if (names := metadata.get("out_sharding")) is not None:
            metadata["out_sharding"] = names[:-1]
        return metadata

    def _codes(self) -> Frozen:
        return getattr(self, stored_names(self.format)["codes"])


def stored_names(weight_format: WeightFormat) -> dict[str, str]:
    """What checkpoints call each of `ARRAY_FIELDS`.

    Two formats can have arrays of the same shapes. Orbax converts dtypes, and Flax passes over
    arrays that only one side has. So only a name keeps one from being restored as the other.
    """
    options = "_zero" * weight_format.zero_point + "_static" * weight_format.input_scale
    # With `power_of_two` or `activations`, the arrays mean the same.
    options += "_channel" * weight_format.per_channel
    codes = f"{weight_format.name}{options}{_CODES}"
    return {field: field for field in ARRAY_FIELDS} | {"codes": codes}


def metadata_of(field: str, array: jax.Array, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the metadata of matrices [..., K, N] into that of one of their quantised arrays."""
    if (names := metadata.get("out_sharding")) is None:
        return dict(metadata)
    rank = array.ndim + {"codes": -1, "global_scale": 2, "input_scale": 2}.get(field, 0)
    *stack, inputs, outputs = list(names) + [None] * (rank - len(names))
    if field == "codes":
        own = [inputs, outputs, None]
    else:  # A scale that spans a whole axis is needed by every shard of that axis.
        sizes = array.shape[len(stack) :]
        own = [
            name if size > 1 else None for name, size in zip((inputs, outputs), sizes, strict=False)
        ]
    return {**metadata, "out_sharding": (*stack, *own)}
