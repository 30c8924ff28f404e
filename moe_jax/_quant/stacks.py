"""Converts whole stacks of matrices, wherever they lie, and checks the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._base import checks
from moe_jax._base.meshes import on_whole_arrays
from moe_jax._quant.array import (
    QuantizedArray,
    check_range,
    checked_matrix,
    expand,
    map_matrices,
    quantize_matrix,
)
from moe_jax._quant.format import WeightFormat

type Runner = Callable[[Any, Any], Any]  # Calls a function on an array, wherever that lies.


def quantize_array(
    name: str, value: Any, weight_format: WeightFormat, run: Runner = on_whole_arrays
) -> QuantizedArray:
    if isinstance(value, QuantizedArray):
        is_switch = weight_format.activations or value.format.activations
        if is_switch and value.format.as_stored == weight_format.as_stored:
            # A step may go on to donate the old arrays.
            return dataclasses.replace(jax.tree.map(jnp.copy, value), format=weight_format)
        raise TypeError(
            f"{name} is already quantised, as {value.format.name}. Dequantise it first, or to "
            "change only its activations, give just those and the format's name."
        )
    w = checks.floats(name, value)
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


@functools.partial(jax.jit, static_argnames="weight_format")
def _quantize_stack(w: jax.Array, weight_format: WeightFormat) -> tuple[QuantizedArray, jax.Array]:
    def convert(matrix: jax.Array) -> tuple[QuantizedArray, jax.Array]:
        return quantize_matrix(matrix, weight_format), jnp.isfinite(matrix).all()

    return map_matrices(convert, w, w.shape[:-2])


@jax.jit
def _dequantize_stack(weights: QuantizedArray) -> jax.Array:
    return expand(weights, jnp.dtype(jnp.float32))


def dequantize_array(name: str, w: QuantizedArray) -> jax.Array:
    return on_whole_arrays(_dequantize_stack, checked_matrix(name, w))
