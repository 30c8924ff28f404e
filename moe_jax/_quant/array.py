"""A stack of quantised matrices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._quant.format import WeightFormat, scheme_of
from moe_jax._quant.rounding import activation_codes
from moe_jax._quant.schemes import Parts

ARRAY_FIELDS = "codes", "scales", "zero_points", "global_scale", "input_scale"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedArray:
    """A pytree that stands for matrices [..., K, N]. docs/quantization.md gives the layouts.

    Attributes:
      codes: [..., blocks along K, N, one column's codes in a block].
      scales: [..., groups along K, groups along N].
      zero_points: uint8, shaped like `scales`; for integers with zero points.
      global_scale: float32 [...]; for "nvfp4".
      input_scale: float32 [...]; for "fp8" with `WeightFormat.input_scale`.
      format: How to read these.
      padding: Unused codes at the end of each column.
    """

    codes: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None = None
    global_scale: jax.Array | None = None
    input_scale: jax.Array | None = None
    format: WeightFormat = dataclasses.field(kw_only=True, metadata={"static": True})
    padding: int = dataclasses.field(default=0, kw_only=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, blocks, outputs, _ = self.codes.shape
        return *stack, blocks * scheme_of(self.format).packing.depth - self.padding, outputs

    @property
    def ndim(self) -> int:
        return self.codes.ndim - 1

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))


type Matrix = jax.Array | QuantizedArray


def is_quantized(value: Any) -> bool:
    return isinstance(value, QuantizedArray)


def without_frozen(tree: Any) -> Any:
    """`tree` with None for each `QuantizedArray`: what has a gradient."""
    return jax.tree.map(lambda w: None if is_quantized(w) else w, tree, is_leaf=is_quantized)


def with_trained(tree: Any, trained: Any) -> Any:
    """Undoes `without_frozen(tree)`, whose arrays may have been replaced."""
    return jax.tree.map(
        lambda w, t: w if is_quantized(w) else t, tree, trained, is_leaf=is_quantized
    )


def format_of(w: Matrix) -> WeightFormat | None:
    return w.format if isinstance(w, QuantizedArray) else None


def common_dtype(x: jax.Array, w: Matrix) -> jnp.dtype:
    """The dtype of `x @ w`. Quantised weights take on that of `x`."""
    return x.dtype if isinstance(w, QuantizedArray) else jnp.result_type(x, w)


@jax.custom_jvp
def _without_gradient(w: jax.Array) -> jax.Array:
    return w


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "Weights that pass through quantize have no gradient, as rounding is flat. To keep them "
        "frozen, quantise them outside the function that is differentiated, or wrap them in "
        "jax.lax.stop_gradient."
    )


@with_standard_promotion
def quantize_matrix(w: jax.Array, weight_format: WeightFormat) -> QuantizedArray:
    scheme, w = scheme_of(weight_format), _without_gradient(w)
    result = pack_matrix(scheme.encode(w.astype(jnp.float32), scheme.block), weight_format)
    input_scale = jnp.ones((), jnp.float32) if weight_format.input_scale else None
    return dataclasses.replace(result, input_scale=input_scale)


def pack_matrix(parts: Parts, weight_format: WeightFormat) -> QuantizedArray:
    """Lays one matrix's codes and scales out for storage. No value changes."""
    packed = scheme_of(weight_format).packing.pack(parts.codes)
    result = QuantizedArray(packed, *parts[1:], format=weight_format)
    return dataclasses.replace(result, padding=result.shape[0] - len(parts.codes))


def unpack_matrix(w: QuantizedArray) -> Parts:
    """Undoes `pack_matrix`."""
    codes = scheme_of(w.format).packing.unpack(w.codes)
    return Parts(codes[: w.shape[0]], w.scales, w.zero_points, w.global_scale)


@functools.lru_cache
def abstract_matrix(shape: tuple[int, ...], weight_format: WeightFormat) -> QuantizedArray:
    """The shapes and dtypes that a matrix of `shape` is stored in."""
    matrix = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(lambda w: quantize_matrix(w, weight_format), matrix)


@with_standard_promotion
def dequantize_matrix(w: QuantizedArray) -> jax.Array:
    scheme = scheme_of(w.format)
    return scheme.decode(unpack_matrix(w), scheme.block)


def map_matrices(function: Callable[[Any], Any], matrices: Any, stack: tuple[int, ...]) -> Any:
    """Maps over the leading axes `stack` one matrix at a time, so that temporaries stay small."""
    flat = jax.tree.map(lambda a: a.reshape(math.prod(stack), *a.shape[len(stack) :]), matrices)
    return jax.tree.map(lambda a: a.reshape(stack + a.shape[1:]), lax.map(function, flat))


def expand(w: Any, dtype: jnp.dtype) -> jax.Array:
    """The matrices that a `QuantizedArray` stands for."""
    return map_matrices(lambda one: dequantize_matrix(one).astype(dtype), w, w.shape[:-2])


def operands(x: jax.Array, w: Matrix) -> tuple[jax.Array, jax.Array]:
    """What `x @ w` multiplies, for one matrix `w`: if it is quantised, exact float32 values."""
    if not isinstance(w, QuantizedArray):
        return x, w
    x, w = x.astype(jnp.float32), lax.stop_gradient(w)
    if round_rows := scheme_of(w.format).round_rows:
        rows = lax.stop_gradient(x)
        if w.input_scale is None:
            rounded = round_rows(rows)
        else:
            rounded = activation_codes(rows, w.input_scale) * w.input_scale
        x = rounded + (x - rows)  # The gradient passes straight through the rounding.
    return x, dequantize_matrix(w)


def rounds_activations(w: Matrix) -> bool:
    return isinstance(w, QuantizedArray) and scheme_of(w.format).round_rows is not None


def checked_matrix(name: str, value: Any) -> Matrix:
    """A float array, or a `QuantizedArray` whose arrays are what its format calls for."""
    if not isinstance(value, QuantizedArray):
        return checks.floats(name, value)
    checks.instance(f"{name}.format", value.format, WeightFormat)
    if value.ndim < 2 or 0 in value.shape[-2:]:
        raise ValueError(
            f"{name}.codes must have shape [..., blocks, N, words], not {value.codes.shape}."
        )
    model = abstract_matrix(value.shape[-2:], value.format)
    for field in ARRAY_FIELDS:
        found = _describe(getattr(value, field), ())
        expected = _describe(getattr(model, field), value.shape[:-2])
        if found != expected:
            raise ValueError(
                f"For {value.format.name} weights of shape {value.shape}, {name}.{field} must be "
                f"{expected}, but got {found}."
            )
    return jax.tree.map(jnp.asarray, value)


def _describe(array: jax.Array | None, stack: tuple[int, ...]) -> str:
    return "None" if array is None else f"{array.dtype}{list(stack + array.shape)}"
