"""Carries an element-wise JAX function, such as an activation, into a Triton kernel.

The function is traced to a list of steps. The kernel takes that as a constant, and unrolls it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.extend.core import Literal

# Under a mesh, autodiff sums scalars over no axes.
_ALIASES = {"add_any": "add", "reduce_sum": "convert_element_type"}
_OPERATIONS = {
    *("abs", "add", "convert_element_type", "div", "eq", "erf", "exp", "ge", "gt", "le", "log"),
    *("logistic", "lt", "max", "min", "mul", "ne", "neg", "one_minus_square", "select_n", "square"),
    *("and", "not", "or", "sqrt", "sub", "tanh"),
}


@dataclasses.dataclass(frozen=True)
class Step:
    """Its result is numbered after the function's arguments and the earlier steps' results."""

    operation: str  # A JAX primitive's name, or "constant".
    operands: tuple[int, ...] = ()
    constant: float = 0.0


@dataclasses.dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    results: tuple[int, ...]


def trace(function: Callable[..., Sequence[jax.Array]], arguments: int) -> Formula:
    """For a function of that many float32 scalars."""
    with jax.disable_jit(), jax.enable_x64(False):  # Without `jit`, the list of equations is flat.
        jaxpr = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), jnp.float32)] * arguments).jaxpr
    numbers, steps = {variable: i for i, variable in enumerate(jaxpr.invars)}, list[Step]()

    def add(step: Step) -> int:
        steps.append(step)
        return arguments + len(steps) - 1

    def number_of(atom: Any) -> int:
        if isinstance(atom, Literal):
            return add(Step("constant", constant=float(atom.val)))
        return numbers[atom]

    for equation in jaxpr.eqns:
        operation = _ALIASES.get(equation.primitive.name, equation.primitive.name)
        is_odd_cast = equation.params.get("new_dtype", jnp.float32) != jnp.float32
        is_many_way = len(equation.invars) > 3  # A `select_n` among three or more.
        if operation not in _OPERATIONS or is_odd_cast or is_many_way:
            raise NotImplementedError(
                f"The Triton kernels cannot compute `{equation}`. Add it to {__name__}."
            )
        numbers[equation.outvars[0]] = add(Step(operation, tuple(map(number_of, equation.invars))))
    results = tuple(map(number_of, jaxpr.outvars))
    return Formula(tuple(steps), results)


def trace_with_slopes(function: Callable[..., jax.Array], arguments: int) -> Formula:
    """Its results are the function's value, and then its derivative by each argument."""

    def value_and_slopes(*values: jax.Array) -> list[jax.Array]:
        value, pull_back = jax.vjp(function, *values)
        return [value, *pull_back(jnp.float32(1))]

    return trace(value_and_slopes, arguments)


@triton.jit
def evaluate(formula: tl.constexpr, arguments: tl.tuple) -> tl.tuple:
    """The results for float32 `arguments` of one shape."""
    values = arguments
    for i in tl.static_range(len(formula.steps)):
        values = values + (_take_step(formula, i, values),)
    results: tl.tuple = ()
    for i in tl.static_range(len(formula.results)):
        results = results + (values[formula.results[i]],)
    return results


@triton.jit
def _take_step(formula: tl.constexpr, index: tl.constexpr, values: tl.tuple) -> tl.tensor:
    step: tl.constexpr = formula.steps[index]
    name: tl.constexpr = step.operation
    if name == "constant":
        result = tl.full(values[0].shape, step.constant, tl.float32)
    elif len(step.operands) == 1:
        result = _unary(name, values[step.operands[0]])
    elif len(step.operands) == 2:
        result = _binary(name, values[step.operands[0]], values[step.operands[1]])
    else:
        is_second = values[step.operands[0]]
        result = tl.where(is_second, values[step.operands[2]], values[step.operands[1]])
    return result


@triton.jit
def _unary(name: tl.constexpr, a: tl.tensor) -> tl.tensor:
    if name == "abs":
        return tl.abs(a)
    elif name == "convert_element_type":
        return a.to(tl.float32)
    elif name == "erf":
        return tl.erf(a)
    elif name == "exp":
        return tl.exp(a)
    elif name == "log":
        return tl.log(a)
    elif name == "logistic":
        return tl.sigmoid(a)
    elif name == "neg":
        return -a
    elif name == "one_minus_square":
        return (1 + a) * (1 - a)
    elif name == "not":
        return ~a
    elif name == "sqrt":
        return tl.sqrt_rn(a)
    elif name == "square":
        return a * a
    else:
        tl.static_assert(name == "tanh")
        # The GPU's own tanh has only 11 good bits, too few for float32.
        return 1 - 2 / (tl.exp(2 * a) + 1)


@triton.jit
def _binary(name: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if name == "add":
        return a + b
    elif name == "sub":
        return a - b
    elif name == "mul":
        return a * b
    elif name == "div":
        return a / b
    elif name == "max":
        return tl.maximum(a, b, tl.PropagateNan.ALL)
    elif name == "min":
        return tl.minimum(a, b, tl.PropagateNan.ALL)
    elif name == "and":
        return a & b
    elif name == "or":
        return a | b
    elif name == "eq":
        return a == b
    elif name == "ne":
        return a != b
    elif name == "lt":
        return a < b
    elif name == "le":
        return a <= b
    elif name == "gt":
        return a > b
    else:
        tl.static_assert(name == "ge")
        return a >= b
