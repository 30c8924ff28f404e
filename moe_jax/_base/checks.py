"""Checks of arguments and settings. Each error names one, what came and what would work."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT_DTYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
MAX_EXPERTS = 2**16
# Row numbers are 32-bit. Half of that range is left for the padding that sorting adds.
MAX_ROWS = 2**30


def count(name: str, value: Any, *, least: int = 1, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(_wrong_type(name, "an integer", value))
    if int(value) < least or (most is not None and int(value) > most):
        allowed = f"at least {least}" if most is None else f"between {least} and {most}"
        raise ValueError(f"{name} must be {allowed}, but got {value}.")


def counts(name: str, values: Any, *, least: int = 1) -> None:
    if isinstance(values, str | Mapping) or not isinstance(values, Collection):
        raise TypeError(_wrong_type(name, "a list of integers", values))
    for value in values:
        count(f"Each of {name}", value, least=least)


def mapping(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(_wrong_type(name, "a mapping from names to values", value))


def number(name: str, value: Any, *, allow_infinite: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(_wrong_type(name, "a number", value))
    if math.isnan(value) or (math.isinf(value) and not allow_infinite):
        raise ValueError(f"{name} must be finite, but got {value}.")


def positive(name: str, value: Any) -> None:
    number(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be positive, but got {value}.")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(_wrong_type(name, "true or false", value))


def choice(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, but got {value!r}.")


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a moe_jax.{kind.__name__}, but got {_describe(value)}.")


def float_dtype(name: str, dtype: Any) -> None:
    try:
        is_known = dtype is not None and jnp.dtype(dtype) in FLOAT_DTYPES
    except TypeError:
        is_known = False
    if not is_known:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, but got {dtype}.")


def array(name: str, value: Any) -> jax.Array:
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be an array, but got {_describe(value)}.")
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, but got {_describe(value)}.") from error


def floats(name: str, value: Any) -> jax.Array:
    result = array(name, value)
    float_dtype(f"The dtype of {name}", result.dtype)
    return result


def float32s(name: str, value: Any) -> jax.Array:
    """For small arrays that are only used in float32. Under x64, users' are float64 by default."""
    result = array(name, value)
    return (result if result.dtype == jnp.float64 else floats(name, result)).astype(jnp.float32)


def int32s(name: str, value: Any) -> jax.Array:
    """Converts integers to int32. Those that do not fit saturate, so they stay out of range."""
    # NumPy's 64-bit integers must be narrowed before JAX wraps them.
    integers: Any = value if isinstance(value, np.ndarray) else array(name, value)
    if not jnp.issubdtype(integers.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but its dtype is {integers.dtype}.")
    held, wanted = jnp.iinfo(integers.dtype), jnp.iinfo(jnp.int32)
    if held.max > wanted.max:
        bounds = max(held.min, wanted.min), wanted.max
        integers = integers.clip(*(integers.dtype.type(bound) for bound in bounds))
    return jnp.asarray(integers.astype(jnp.int32))


def ids(name: str, value: Any, x: jax.Array) -> jax.Array:
    result = int32s(name, value)
    if result.ndim != x.ndim or result.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} must have shape [..., k] with x's leading axes {x.shape[:-1]}, "
            f"but got {result.shape}."
        )
    rows("tokens × top_k", result.size)
    return result


def shape(name: str, value: Any, expected: tuple[int, ...], meaning: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {meaning} = {expected}, but got {value.shape}.")


def rank(name: str, value: Any, expected: int, meaning: str) -> None:
    if value.ndim != expected:
        raise ValueError(f"{name} must have shape {meaning}, but got {value.shape}.")


def last_axis(name: str, value: jax.Array, size: int, meaning: str) -> None:
    if value.shape[-1:] != (size,):
        raise ValueError(
            f"{name} must have shape [..., {meaning}] with {meaning} = {size}, "
            f"but got {value.shape}."
        )


def rows(meaning: str, value: int) -> None:
    if value > MAX_ROWS:
        raise ValueError(
            f"{meaning} is {value:,}, but row numbers are 32-bit and the limit is {MAX_ROWS:,}. "
            "Split the batch."
        )


def _wrong_type(name: str, wanted: str, value: Any) -> str:
    static = " from Python (static under jit)" * isinstance(value, jax.Array)
    return f"{name} must be {wanted}{static}, but got {value!r}."


def _describe(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
