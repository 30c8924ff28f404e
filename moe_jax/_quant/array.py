"""A stack of quantised matrices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._quant.format import FormatLike, WeightFormat, scheme_of
from moe_jax._quant.rounding import activation_codes
from moe_jax._quant.schemes import Parts

ARRAY_FIELDS = "codes", "scales", "zero_points", "global_scale", "input_scale"
_LEAST_FLOAT16, _MOST_FLOAT16 = 2**-14, 65_504  # With all of its precision.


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

    @classmethod
    @with_standard_promotion
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        format: FormatLike,
        *,
        zero_points: ArrayLike | None = None,
        global_scale: ArrayLike | None = None,
        input_scale: ArrayLike | None = None,
    ) -> "QuantizedArray":
        """Packs the result of your own quantiser for the kernels. Nothing is rounded.

        >>> w = QuantizedArray.from_codes(jnp.array([[131], [126]]), jnp.array([[0.5]]), "int8")
        >>> w.shape, w.to_codes()["codes"].tolist()
        ((2, 1), [[131], [126]])

        Args:
          codes: [..., K, N], one for each weight: float8_e4m3fn, or unsigned values in any integer
            type. docs/quantization.md says what each stands for.
          scales: As the attribute. Where that is float32, they may also be 16-bit floats.
          format: A `WeightFormat`, or the name of one.
          zero_points: As the attribute, if the format has them.
          global_scale: Likewise.
          input_scale: Likewise.
        """
        weight_format = format if isinstance(format, WeightFormat) else WeightFormat(format)
        if len(shape := np.shape(codes)) < 2 or 0 in shape[-2:]:
            raise ValueError(f"codes must have shape [..., K, N] with K, N ≥ 1, but got {shape}.")
        scheme, model = scheme_of(weight_format), abstract_matrix(shape[-2:], weight_format)
        models = vars(model) | {"codes": jax.eval_shape(unpack_matrix, model).codes}
        given = codes, scales, zero_points, global_scale, input_scale
        arrays: dict[str, Any] = {}
        for name, value in zip(ARRAY_FIELDS, given, strict=True):
            if (value is None) != (models[name] is None):
                raise ValueError(
                    f"{weight_format} {'needs' if value is None else 'has no'} {name}."
                )
            if value is not None:
                bits = 8 if name == "scales" else scheme.coding.bits
                arrays[name] = _as_stored(name, value, models[name].dtype, bits)
        arrays["codes"] = map_matrices(scheme.packing.pack, arrays["codes"], shape[:-2])
        result = dataclasses.replace(model, **arrays)
        checked_matrix("from_codes(...)", result)
        check_range("these codes", result)
        return result

    @with_standard_promotion
    def to_codes(self) -> dict[str, Any]:
        """The arguments with which `from_codes` makes this array, by name."""
        codes = map_matrices(lambda one: unpack_matrix(one).codes, self, self.shape[:-2])
        arrays = {name: a for name in ARRAY_FIELDS if (a := getattr(self, name)) is not None}
        return arrays | {"codes": codes, "format": self.format}

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrices that it stands for."""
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


@with_standard_promotion
def operands(x: jax.Array, w: Matrix, rounds: bool = True) -> tuple[jax.Array, jax.Array]:
    """What `x @ w` multiplies, for one matrix `w`: if it is quantised, exact float32 values.

    Derivatives pass straight through whatever the format `rounds` on the way to its matmul.
    """
    if not isinstance(w, QuantizedArray):
        return x, w
    x, w = x.astype(jnp.float32), lax.stop_gradient(w)
    if not rounds:
        return x, dequantize_matrix(w)
    if round_rows := scheme_of(w.format).round_rows:
        rows = lax.stop_gradient(x)
        if w.input_scale is None:
            rounded = round_rows(rows)
        else:
            rounded = activation_codes(rows, w.input_scale) * w.input_scale
        x = rounded + (x - rows)  # The gradient passes straight through the rounding.
    return x, scheme_of(w.format).multiplied(unpack_matrix(w))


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


def _as_stored(name: str, value: Any, dtype: jnp.dtype, bits: int) -> jax.Array:
    """One of a user's plain arrays, in the stored `dtype`. No value may change on the way."""
    array = value if isinstance(value, np.ndarray) else checks.array(name, value)
    is_known = not isinstance(array, jax.core.Tracer) and array.size > 0
    if jnp.issubdtype(dtype, jnp.integer):
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers, but its dtype is {array.dtype}.")
        if is_known and not 0 <= int(array.min()) <= int(array.max()) < 2**bits:
            raise ValueError(
                f"{name} must lie between 0 and {2**bits - 1}, but go from {array.min()} to "
                f"{array.max()}. To make signed ones unsigned, add {2 ** (bits - 1)}."
            )
    elif array.dtype != dtype and (dtype != jnp.float32 or array.dtype not in checks.FLOAT_DTYPES):
        raise TypeError(f"{name} must be {dtype}, but its dtype is {array.dtype}.")
    elif is_known and not jnp.isfinite(array).all():
        raise ValueError(f"{name} must be finite.")
    elif (
        is_known
        and name == "scales"
        and dtype.itemsize == 1
        and np.signbit(np.float32(array)).any()
    ):
        raise ValueError("8-bit scales must not be negative, since the kernels read no sign there.")
    return jnp.asarray(array.astype(dtype))


def _describe(array: jax.Array | None, stack: tuple[int, ...]) -> str:
    return "None" if array is None else f"{array.dtype}{list(stack + array.shape)}"
