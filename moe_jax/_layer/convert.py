"""`quantize` and `dequantize`, for an array, `Experts` or a `MoE`."""

import dataclasses
import functools
from collections.abc import Mapping
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from moe_jax._base import checks
from moe_jax._base.meshes import on_whole_arrays
from moe_jax._experts.weights import EVERY_AXES, MATRICES, SHARED, Experts, matrices_in, prefix_of
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.settings import (
    FORMAT_SETTINGS,
    check_settings,
    held_format,
    layout_of,
    matrices_of,
)
from moe_jax._layer.variables import QuantizedWeight
from moe_jax._quant.array import Matrix, QuantizedArray, format_of
from moe_jax._quant.format import FormatLike, WeightFormat
from moe_jax._quant.stacks import dequantize_array, quantize_array


def quantize(
    weights: Any,
    weight_format: FormatLike,
    *,
    group_size: int | EllipsisType | None = ...,
    zero_point: bool = False,
    per_channel: bool = False,
    power_of_two: bool = False,
    activations: str | None = None,
    shared: bool = False,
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
      activations: With a name, as in `WeightFormat`. Weights that are already in the named format
        take on this option, and keep their codes, scales and other options. So does a
        quantised shared expert whose format has the same name.
      shared: For a `MoE`, whether to quantise its shared expert too. Routed experts that are
        already in the named format keep their codes, and the shared expert takes their options,
        `activations` among them.

    Returns:
      A `QuantizedArray`, or the like of `weights` with its experts' matrices quantised.
    """
    checks.flag("shared", shared)
    flags = {"zero_point": zero_point, "per_channel": per_channel, "power_of_two": power_of_two}
    has_options, held = group_size is not ... or any(flags.values()), _format_in(weights)
    if isinstance(weight_format, WeightFormat):
        if has_options or activations is not None:
            raise ValueError("With a WeightFormat, set group_size and the other options inside it.")
    elif held and held.name == weight_format and not has_options:
        # A call that only adds the shared expert must not switch the routed ones back.
        adds_shared = shared and isinstance(weights, MoE) and not weights.shared_weight_format
        if adds_shared and activations is None:
            activations = held.activations
        weight_format = dataclasses.replace(held, activations=activations)
    else:
        weight_format = WeightFormat(weight_format, group_size, **flags, activations=activations)
    if weight_format.input_scale:
        raise ValueError("Static input scales need calibration, which quantize does not do.")
    if isinstance(weights, MoE):
        return _quantized_layer(weights, weight_format, shared)
    if isinstance(weights, nnx.Module | linen.Module | Mapping):
        raise TypeError(
            "weights must be an array, Experts or an NNX moe_jax.MoE, but got a "
            f"{'Linen ' * isinstance(weights, linen.Module)}{type(weights).__name__}. "
            "Quantise each layer in turn; "
            "docs/porting.md shows how for Linen."
        )
    if shared:
        raise TypeError("shared=True is for a MoE, as only that has a shared expert.")
    if isinstance(weights, Experts):
        changed: Any = {
            name: quantize_array(name, matrix, weight_format)
            for name, matrix in matrices_in(weights).items()
        }
        return copy_with(weights, changed)
    return quantize_array("weights", weights, weight_format)


def _quantized_layer(layer: MoE, weight_format: WeightFormat, shared: bool) -> MoE:
    new, of_shared = nnx.clone(layer), held_format(layer, SHARED + "w_up")
    new.compute_format = None  # Its rounding is now done for good.
    new.weight_format = weight_format
    # If the routed experts set no options, `shared` asks for exactly those of the call.
    is_asked = shared and not layer.weight_format
    if of_shared and of_shared.name == weight_format.name and not is_asked:
        activations = weight_format.activations
        new.shared_weight_format = dataclasses.replace(of_shared, activations=activations)
    elif shared:
        new.shared_weight_format = weight_format
    check_settings(new)
    layout, arrays, matrices = layout_of(new), layer._arrays(), {}
    names = [
        name for name in matrices_of(new) if held_format(new, name) != held_format(layer, name)
    ]
    for name in names or ["w_up"]:  # With nothing to do, this says that it is already quantised.
        run = functools.partial(layout.by_expert, name) if layout else on_whole_arrays
        matrices[name] = quantize_array(
            name, arrays[name], held_format(new, name) or weight_format, run
        )
    return with_matrices(new, matrices)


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
        return copy_with(weights, changed)
    if isinstance(weights, MoE):
        return with_matrices(weights, dequantized_matrices(weights, "", SHARED))
    if not isinstance(weights, QuantizedArray):
        raise TypeError(
            "weights must be a QuantizedArray, Experts or a MoE, "
            f"but got a value of type {type(weights).__name__}."
        )
    return dequantize_array("weights", weights)


def dequantized_matrices(layer: MoE, *prefixes: str) -> dict[str, Matrix]:
    """The values of the quantised ones whose names have these prefixes."""
    layout = layout_of(layer)
    return {
        name: layout.by_expert(name, dequantize, w) if layout else dequantize(w)
        for name, w in layer._arrays().items()
        if isinstance(w, QuantizedArray) and prefix_of(name) in prefixes
    }


def copy_with(experts: Experts, changed: Mapping[str, Any]) -> Experts:
    """It shares no array with `experts`, which a step may go on to donate."""
    kept = {name: array for name, array in vars(experts).items() if name not in changed}
    return Experts(**jax.tree.map(jnp.copy, kept), **changed)


def _format_in(weights: Any) -> WeightFormat | None:
    experts = weights.experts if isinstance(weights, MoE) else weights
    return format_of(experts.w_up if isinstance(experts, Experts) else experts)


def with_matrices(layer: MoE, matrices: Mapping[str, Matrix]) -> MoE:
    """A copy of `layer` with other matrices, which keep their metadata, and with their formats."""
    layer = nnx.clone(layer)
    for name, matrix in matrices.items():
        setattr(layer, FORMAT_SETTINGS[prefix_of(name)], format_of(matrix))
    others = nnx.state(layer, nnx.Not(lambda path, _: path[0] in matrices))
    nnx.update(layer, jax.tree.map(jnp.copy, others))  # A step may go on to donate the old ones.
    for name, matrix in matrices.items():
        metadata = metadata_for(layer, name)
        if isinstance(matrix, QuantizedArray):
            setattr(layer, name, QuantizedWeight(matrix, metadata))
        else:
            setattr(layer, name, nnx.Param(matrix, **metadata))
    split_biases_anew(layer)
    return layer


def split_biases_anew(layer: MoE) -> None:
    """They and the adapters follow their matrices, whose format has just been set."""
    names = EVERY_AXES.keys() - MATRICES
    for name in *names, *(SHARED + name for name in names):
        if (bias := getattr(layer, name)) is None:
            continue
        if (metadata := metadata_for(layer, name)) != bias.get_metadata():
            setattr(layer, name, type(bias)(bias[...], **metadata))


def metadata_for(layer: MoE, name: str) -> dict[str, Any]:
    """That of an expert's array, for the present formats, which may call for another split."""
    metadata, layout = dict(getattr(layer, name).get_metadata()), layout_of(layer)
    if layout and layout.tensor_axes and "out_sharding" in metadata:
        names, rank = tuple(metadata["out_sharding"]), len(layout.splits(name))
        other = dataclasses.replace(
            layout, deals_experts=not layout.deals_experts, splits_shared=not layout.splits_shared
        )
        if names[-rank:] == other.metadata(name).get("out_sharding"):
            metadata["out_sharding"] = names[:-rank] + layout.metadata(name)["out_sharding"]
    return metadata
