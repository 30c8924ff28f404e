"""Rewrites an element-wise function, such as a user's activation, in what every kernel computes."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

type Elementwise = Callable[..., Any]

_PROBE = 2, 3  # The shape on which a function shows whether it mixes elements.
_AXIS_PARAMETERS = {"axis", "dimension", "dimensions", "dimension_numbers", "permutation"}
_CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call"
_SMALL = 0.05  # Below this, adding 1 would lose more bits than five terms of a series do.


def _log1p(x: jax.Array) -> jax.Array:
    series = x * (1.0 + x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4 + x * (1 / 5)))))
    return jnp.where(jnp.abs(x) < _SMALL, series, jnp.log(1.0 + x))


def _expm1(x: jax.Array) -> jax.Array:
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return jnp.where(jnp.abs(x) < _SMALL, series, jnp.exp(x) - 1.0)


def _integer_power(x: jax.Array, y: int) -> Any:
    product = functools.reduce(operator.mul, [x] * abs(y)) if y else 1.0
    return 1.0 / product if y < 0 else product


def _power(x: jax.Array, y: Any) -> Any:
    is_whole = isinstance(y, float) and y.is_integer()
    return _integer_power(x, int(y)) if is_whole else jnp.exp(y * jnp.log(x))


def _select(is_second: Any, first: Any, second: Any) -> Any:
    """A choice among constants stays one, so that `_power` can see it."""
    if isinstance(is_second, bool):
        return second if is_second else first
    return jnp.where(is_second, second, first)


def _as_float(x: Any) -> Any:
    return _select(x, 0.0, 1.0) if jnp.result_type(x) == jnp.bool_ else x


# By the name of a JAX primitive, or of a function that JAX keeps whole.
_OPERATIONS: dict[str, Elementwise] = {
    **{name: getattr(lax, name) for name in ("erf", "exp", "log", "logistic", "sqrt", "tanh")},
    **{name: getattr(operator, name) for name in ("abs", "add", "mul", "neg", "sub")},
    **{name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    **dict.fromkeys(("broadcast_in_dim", "copy", "reshard", "stop_gradient"), lambda x: x),
    "add_any": operator.add,
    "and": jnp.logical_and,
    "clamp": lambda least, x, most: jnp.minimum(jnp.maximum(x, least), most),
    "convert_element_type": _as_float,
    "div": operator.truediv,
    "erfc": lambda x: 1.0 - lax.erf(x),
    "exp_neg_sq": lambda x: jnp.exp(-x * x),  # In erf's slope, where JAX makes it of bits.
    "expm1": _expm1,
    "integer_pow": _integer_power,
    "log1p": _log1p,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "not": jnp.logical_not,
    "one_minus_square": lambda x: (1.0 + x) * (1.0 - x),
    "or": jnp.logical_or,
    "pow": _power,
    "rsqrt": lambda x: 1.0 / lax.sqrt(x),
    "select_n": _select,
    "sign": lambda x: _as_float(x > 0.0) - _as_float(x < 0.0),
    "square": lambda x: x * x,
}


@functools.lru_cache
def check_elementwise(name: str, function: Elementwise, arguments: int) -> None:
    """Raises unless `function` maps that many float32 arrays to one, element by element."""
    try:
        traced = _trace(function, arguments, _PROBE)
    except (TypeError, ValueError) as error:
        raise TypeError(f"JAX cannot trace {name} on float32 arrays: {error}") from error
    if [(out.shape, out.dtype) for out in traced.out_avals] != [(_PROBE, jnp.float32)]:
        raise TypeError(f"{name} must return one float32 array with the shape of its arguments.")
    if any(isinstance(value, jax.core.Tracer) or jnp.ndim(value) for value in traced.consts):
        raise TypeError(f"{name} may close over numbers, but not over arrays or traced values.")
    for equation in _equations(traced.jaxpr):
        if any(variable.aval.shape == _PROBE for variable in equation.invars) and (
            any(variable.aval.shape != _PROBE for variable in equation.outvars)
            or equation.params.keys() & _AXIS_PARAMETERS
        ):
            raise ValueError(
                f"{name} must work element by element, but it uses {equation.primitive.name}."
            )


def simplified(name: str, function: Elementwise, arguments: int) -> Elementwise:
    """Gives the list of `function`'s results. It is not meant to be differentiated."""
    traced = _trace(function, arguments, ())
    for equation in _equations(traced.jaxpr):
        operation, dtype = _name_of(equation), equation.outvars[0].aval.dtype
        if operation not in (*_OPERATIONS, *_CALLS) or dtype not in (jnp.float32, jnp.bool_):
            raise ValueError(
                f"The kernels cannot compute {name}, which uses {operation} to get {dtype}. They "
                "have float32 arithmetic, comparisons, where, powers, sqrt, exp, log, tanh "
                "and erf, and what jax.nn makes of those. Rewrite it, or pass backend='xla'."
            )
    return lambda *arrays: _evaluate(traced, arrays)


def _trace(function: Elementwise, arguments: int, shape: tuple[int, ...]) -> Any:
    # The result is kept, so it must not depend on the caller's mesh or settings.
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with no_mesh, jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32)] * arguments
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*shapes)


def _name_of(equation: Any) -> str:
    called = equation.params.get("call_jaxpr")
    is_known = called and called.jaxpr.debug_info.func_name == "exp_neg_sq"
    return "exp_neg_sq" if is_known else equation.primitive.name


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        if _name_of(equation) not in _OPERATIONS:
            for inner in jaxprs_in_params(equation.params):
                yield from _equations(inner)


def _evaluate(traced: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, (value.item() for value in traced.consts), strict=True))
    values |= zip(jaxpr.invars, arguments, strict=True)

    def value_of(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return bool(atom.val) if jnp.result_type(atom.val) == jnp.bool_ else float(atom.val)
        return values[atom]

    for equation in jaxpr.eqns:
        name, parameters = _name_of(equation), equation.params
        operands = list(map(value_of, equation.invars))
        if name in _CALLS:
            results = _evaluate(parameters.get("jaxpr") or parameters["call_jaxpr"], operands)
        else:
            power = [parameters["y"]] if name == "integer_pow" else []
            results = [_OPERATIONS[name](*operands, *power)]
        values |= zip(equation.outvars, results, strict=True)
    return list(map(value_of, jaxpr.outvars))
