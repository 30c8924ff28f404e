"""`quantize` and `dequantize`, for an array, `Experts` or a `MoE`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from moe_jax import _checks
from moe_jax._experts import MATRICES, Experts
from moe_jax._layer import MoE
from moe_jax._meshes import on_whole_arrays
from moe_jax._quant.array import (
    QuantizedArray,
    check_range,
    checked_matrix,
    expand,
    map_matrices,
    quantize_matrix,
)
from moe_jax._quant.format import FormatLike, WeightFormat
from moe_jax._quant.variables import QuantizedWeight
from moe_jax._settings import Settings

type Runner = Callable[[Any, Any], Any]  # Calls a function on an array, wherever that lies.


def quantize(
    weights: Any,
    weight_format: FormatLike,
    *,
    group_size: int | EllipsisType | None = ...,
    zero_point: bool = False,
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

    Returns:
      A `QuantizedArray`, or the like of `weights` with its routed experts' matrices quantised.
    """
    if not isinstance(weight_format, WeightFormat):
        weight_format = WeightFormat(weight_format, group_size, zero_point)
    elif group_size is not ... or zero_point:
        raise ValueError("With a WeightFormat, set group_size and zero_point inside it.")
    if weight_format.input_scale:
        raise ValueError("Static input scales need calibration, which quantize does not do.")

    def convert(experts: Experts, run: Runner) -> Experts:
        changed: Any = {
            name: _quantize_array(name, matrix, weight_format, run)
            for name in MATRICES
            if (matrix := getattr(experts, name)) is not None
        }
        return _copy_with(experts, changed)

    if isinstance(weights, Experts):
        return convert(weights, on_whole_arrays)
    if isinstance(weights, MoE):
        layout = dataclasses.replace(Settings.of(weights), weight_format=weight_format).layout
        experts = convert(weights.experts, layout.by_expert if layout else on_whole_arrays)
        return _with_experts(weights, experts, weight_format)
    if isinstance(weights, nnx.Module | linen.Module | Mapping):
        raise TypeError(
            "weights must be an array, Experts or an NNX moe_jax.MoE, but got a "
            f"{type(weights).__module__}.{type(weights).__name__}. Quantise each layer in turn; "
            "docs/porting.md shows how for Linen."
        )
    return _quantize_array("weights", weights, weight_format, on_whole_arrays)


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
    return on_whole_arrays(_dequantize_stack, checked_matrix("weights", weights))


@jax.jit
def _dequantize_stack(weights: QuantizedArray) -> jax.Array:
    return expand(weights, jnp.dtype(jnp.float32))


@functools.partial(jax.jit, static_argnames="weight_format")
def _quantize_stack(w: jax.Array, weight_format: WeightFormat) -> tuple[QuantizedArray, jax.Array]:
    def convert(matrix: jax.Array) -> tuple[QuantizedArray, jax.Array]:
        return quantize_matrix(matrix, weight_format), jnp.isfinite(matrix).all()

    return map_matrices(convert, w, w.shape[:-2])


def _quantize_array(
    name: str, value: Any, weight_format: WeightFormat, run: Runner
) -> QuantizedArray:
    if isinstance(value, QuantizedArray):
        raise TypeError(
            f"{name} is already quantised, as {value.format.name}. Dequantise it first."
        )
    w = _checks.floats(name, value)
    if w.ndim < 2 or 0 in w.shape[-2:]:
        raise ValueError(f"{name} must have shape [..., K, N] with K, N ≥ 1, but got {w.shape}.")
    convert = functools.partial(_quantize_stack, weight_format=weight_format)
    result, is_finite = run(convert, w)
    if not isinstance(is_finite, jax.core.Tracer) and not is_finite.all():
        index = ", ".join(map(str, np.argwhere(~np.asarray(is_finite))[0]))
        place = f"expert {index} of {name}" if index else name
        raise ValueError(
            f"Only finite weights can be quantised, but {place} holds NaN or infinity."
        )
    check_range(name, result)
    return result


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
        metadata = getattr(layer, name).get_metadata()
        if isinstance(matrix, QuantizedArray):
            setattr(layer, name, QuantizedWeight(matrix, metadata))
        else:
            setattr(layer, name, nnx.Param(matrix, **metadata))
    return layer
