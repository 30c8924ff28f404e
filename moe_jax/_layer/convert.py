"""`quantize` and `dequantize`, for an array, `Experts` or a `MoE`."""

import dataclasses
from collections.abc import Mapping
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from moe_jax._base.meshes import on_whole_arrays
from moe_jax._experts.weights import AXES, MATRICES, Experts
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.settings import layout_of, sizes_of
from moe_jax._layer.variables import QuantizedWeight
from moe_jax._quant.array import (
    QuantizedArray,
)
from moe_jax._quant.format import FormatLike, WeightFormat
from moe_jax._quant.stacks import Runner, dequantize_array, quantize_array


def quantize(
    weights: Any,
    weight_format: FormatLike,
    *,
    group_size: int | EllipsisType | None = ...,
    zero_point: bool = False,
    per_channel: bool = False,
    power_of_two: bool = False,
) -> Any:
    """Rounds weights to the nearest values of a format, one expert at a time.

    >>> small = quantize(jnp.ones((4, 256, 8)), "mxfp4")
    >>> small.shape, 8 * small.nbytes / (4 * 256 * 8)
    ((4, 256, 8), 4.25)

    Args:
      weights: Matrices [..., K, N], `Experts` or a `MoE`. It is left as it is. Outside `jit`,
        weights are refused if they are not finite, or beyond the format's range.
      weight_format: A `WeightFormat`, or the name of one.
      group_size: With a name, as in `WeightFormat`.
      zero_point: With a name, as in `WeightFormat`.
      per_channel: With a name, as in `WeightFormat`.
      power_of_two: With a name, as in `WeightFormat`.

    Returns:
      A `QuantizedArray`, or the like of `weights` with its routed experts' matrices quantised.
    """
    flags = {"zero_point": zero_point, "per_channel": per_channel, "power_of_two": power_of_two}
    if not isinstance(weight_format, WeightFormat):
        weight_format = WeightFormat(weight_format, group_size, **flags)
    elif group_size is not ... or any(flags.values()):
        raise ValueError("With a WeightFormat, set group_size and the other options inside it.")
    if weight_format.input_scale:
        raise ValueError("Static input scales need calibration, which quantize does not do.")

    def convert(experts: Experts, run: Runner) -> Experts:
        changed: Any = {
            name: quantize_array(name, matrix, weight_format, run)
            for name in MATRICES
            if (matrix := getattr(experts, name)) is not None
        }
        return _copy_with(experts, changed)

    if isinstance(weights, Experts):
        return convert(weights, on_whole_arrays)
    if isinstance(weights, MoE):
        layout = layout_of(weights)
        layout = layout and layout.fit(sizes_of(weights), weight_format)
        experts = convert(weights.experts, layout.by_expert if layout else on_whole_arrays)
        return _with_experts(weights, experts, weight_format)
    if isinstance(weights, nnx.Module | linen.Module | Mapping):
        raise TypeError(
            "weights must be an array, Experts or an NNX moe_jax.MoE, but got a "
            f"{'Linen ' * isinstance(weights, linen.Module)}{type(weights).__name__}. "
            "Quantise each layer in turn; "
            "docs/porting.md shows how for Linen."
        )
    return quantize_array("weights", weights, weight_format)


def dequantize(weights: Any) -> Any:
    """The exact values that the codes stand for, in float32.

    >>> dequantize(quantize(jnp.array([[6.0], [-1.4]]), "mxfp4")).tolist()
    [[6.0], [-1.5]]

    Args:
      weights: A `QuantizedArray`, `Experts` or a `MoE`. What is not quantised in it stays as it is.
    """
    if isinstance(weights, Experts):
        changed: Any = {
            name: dequantize(matrix)
            for name in MATRICES
            if isinstance(matrix := getattr(weights, name), QuantizedArray)
        }
        return _copy_with(weights, changed)
    if isinstance(weights, MoE):
        return _with_experts(weights, dequantize(weights.experts), None)
    if not isinstance(weights, QuantizedArray):
        raise TypeError(
            "weights must be a QuantizedArray, Experts or a MoE, "
            f"but got a value of type {type(weights).__name__}."
        )
    return dequantize_array("weights", weights)


def _copy_with(experts: Experts, changed: Mapping[str, Any]) -> Experts:
    """It shares no array with `experts`, which a step may go on to donate."""
    kept = {name: array for name, array in vars(experts).items() if name not in changed}
    return Experts(**jax.tree.map(jnp.copy, kept), **changed)


def _with_experts(layer: MoE, experts: Experts, weight_format: WeightFormat | None) -> MoE:
    """A copy of `layer` with other matrices, which keep their metadata."""
    layer = nnx.clone(layer)
    layer.weight_format = weight_format
    others = nnx.state(layer, nnx.Not(lambda path, _: path[0] in MATRICES))
    nnx.update(layer, jax.tree.map(jnp.copy, others))  # A step may go on to donate the old ones.
    for name in MATRICES:
        if (matrix := getattr(experts, name)) is None:
            continue
        metadata = metadata_for(layer, name)
        if isinstance(matrix, QuantizedArray):
            setattr(layer, name, QuantizedWeight(matrix, metadata))
        else:
            setattr(layer, name, nnx.Param(matrix, **metadata))
    split_biases_anew(layer)
    return layer


def split_biases_anew(layer: MoE) -> None:
    """They follow their matrices, whose format has just been set."""
    for name in AXES.keys() - MATRICES:
        if (bias := getattr(layer, name)) is None:
            continue
        if (metadata := metadata_for(layer, name)) != bias.get_metadata():
            setattr(layer, name, nnx.Param(bias[...], **metadata))


def metadata_for(layer: MoE, name: str) -> dict[str, Any]:
    """That of a routed array, for the layer's present format, which may call for another split."""
    metadata, layout = dict(getattr(layer, name).get_metadata()), layout_of(layer)
    if layout and layout.tensor_axes and "out_sharding" in metadata:
        names, rank = tuple(metadata["out_sharding"]), len(AXES[name])
        other = dataclasses.replace(layout, deals_experts=not layout.deals_experts)
        if names[-rank:] == other.metadata(name).get("out_sharding"):
            metadata["out_sharding"] = names[:-rank] + layout.metadata(name)["out_sharding"]
    return metadata
