"""What JAX's `precision` arguments ask of a matmul."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_Preset = lax.DotAlgorithmPreset
# The settings of `jax.default_matmul_precision` that let XLA round float32 operands to TF32.
_ALLOW_TF32 = None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32"
_ROUNDED_TO = {
    _Preset.F16_F16_F16: jnp.float16,
    _Preset.F16_F16_F32: jnp.float16,
    _Preset.BF16_BF16_BF16: jnp.bfloat16,
    _Preset.BF16_BF16_F32: jnp.bfloat16,
    _Preset.F64_F64_F64: jnp.float64,
}


class Precision(NamedTuple):
    level: str  # A setting of `jax.default_matmul_precision`, for float32 operands.
    operands: tuple[jnp.dtype, jnp.dtype] | None = None  # What an algorithm casts them to.


def allows_tf32() -> bool:
    return jax.default_matmul_precision.value in _ALLOW_TF32


def resolve_precision(precision: Any) -> Precision:
    """An algorithm that splits its operands into parts counts as "highest"."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    if isinstance(precision, str):
        precision = _Preset.__members__.get(precision, precision)
    if isinstance(precision, lax.DotAlgorithm):
        if precision.num_primitive_operations > 1:
            return Precision("highest")
        return _casting(precision.lhs_precision_type, precision.rhs_precision_type)
    if isinstance(precision, _Preset):
        if dtype := _ROUNDED_TO.get(precision):
            return _casting(dtype, dtype)
        is_rough = precision in (_Preset.DEFAULT, _Preset.TF32_TF32_F32)
        return Precision("default" if is_rough else "highest")
    is_pair = isinstance(precision, tuple | list) and len(precision) == 2
    try:
        levels = [lax.Precision(each) for each in (precision if is_pair else [precision])]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "precision must be None, a jax.lax.Precision or its name, a pair of those, or a dot "
            f"algorithm, but got {precision!r}."
        ) from error
    return Precision(max(levels, key=lambda level: level.value).name.lower())


def _casting(lhs: Any, rhs: Any) -> Precision:
    dtypes = jnp.dtype(lhs), jnp.dtype(rhs)
    if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes):
        raise ValueError("This precision multiplies in 64 bits, which needs jax_enable_x64.")
    return Precision("highest", dtypes)
