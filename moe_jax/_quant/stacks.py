"""Converts whole stacks of matrices, wherever they lie, and checks the result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_jax._base import checks
from moe_jax._base.meshes import on_whole_arrays
from moe_jax._quant.array import (
    QuantizedArray,
    checked_matrix,
    expand,
    map_matrices,
    quantize_matrix,
)
from moe_jax._quant.format import WeightFormat, scheme_of

_LEAST_FLOAT16, _MOST_FLOAT16 = 2**-14, 65_504  # With all of its precision.

type Runner = Callable[[Any, Any], Any]  # Calls a function on an array, wherever that lies.


def quantize_array(
    name: str, value: Any, weight_format: WeightFormat, run: Runner = on_whole_arrays
) -> QuantizedArray:
    if isinstance(value, QuantizedArray):
        raise TypeError(
            f"{name} is already quantised, as {value.format.name}. Dequantise it first."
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


def check_range(name: str, w: QuantizedArray) -> None:
    """Raises if the kernels would decode `w` into 16-bit floats that cannot hold it.

    Other formats' scales, and those of whole columns, are applied to the float32 sums.
    """
    reach = w.format.group_size and scheme_of(w.format).reach
    if not reach or not w.scales.size:
        return
    largest = reach(w.scales, w.format.zero_point)

    def refuse(is_wrong: Any, found: Any) -> None:
        if is_wrong:
            raise ValueError(
                f"The kernels decode {w.format.name} into 16 bits, so its largest value must lie "
                f"between {_LEAST_FLOAT16:.1e} and {_MOST_FLOAT16:,}, but the scales of {name} "
                f"reach {float(found):.1e}. Rescale the weights, or use nvfp4, fp8 or plain int8."
            )

    is_tiny = (largest >= 2**-120) & (largest < _LEAST_FLOAT16)  # Zeros get the least scale of all.
    is_outside = is_tiny | (largest > _MOST_FLOAT16)
    if not isinstance(largest, jax.core.Tracer):
        return refuse(is_outside, largest)
    is_outside &= jnp.isfinite(largest)  # Weights that are not finite stay so.
    # `vmap` takes both branches, so the callback must look again.
    lax.cond(is_outside, lambda: jax.debug.callback(refuse, is_outside, largest), lambda: None)
