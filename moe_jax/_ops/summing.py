"""Evaluates a jaxpr, and adds its results to running totals.

Two things travel through it. Casts that were made beforehand go forwards with the arguments. Each
total goes backwards, to the equation that makes its result, as long as nothing else reads that
result. An equation with no rule here runs as it is, and the total is added afterwards.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from moe_jax._backends.staging import either_p
from moe_jax._base.addable import addable_p


class Precast(NamedTuple):
    """A float32 array, with its casts by dtype. JAX drops those that go unused."""

    value: jax.Array
    casts: dict[str, jax.Array]


type Value = Any  # An array, or a `Precast`.
type Total = jax.Array | None
type Rule = Callable[[core.JaxprEqn, list[Value], list[Total]], Sequence[Value]]


def with_casts(array: jax.Array) -> Value:
    if array.dtype != jnp.float32:
        return array
    return Precast(array, {dtype: array.astype(dtype) for dtype in ("bfloat16", "float16")})


def value_of(value: Value) -> jax.Array:
    return value.value if isinstance(value, Precast) else value


def evaluate(jaxpr: core.Jaxpr, arguments: Sequence[Value], totals: Sequence[Total]) -> list[Value]:
    """Each of the results, plus its total if it has one."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))
    owed = _totals_by_variable(jaxpr, totals)

    def read(atom: Any) -> Value:
        return jnp.asarray(atom.val, atom.aval.dtype) if _is_literal(atom) else values[atom]

    def read_sum(atom: Any, total: Total) -> Value:
        return read(atom) if not _is_literal(atom) and atom in owed else _plus(total, read(atom))

    for equation in jaxpr.eqns:
        inputs = [a.val if isinstance(a, core.Literal) else values[a] for a in equation.invars]
        own = [owed.get(variable) for variable in equation.outvars]
        if equation.primitive is either_p:
            inputs[: len(own)] = map(read_sum, equation.invars, own)
        is_plain = not any(isinstance(each, Precast) for each in inputs) and _are_none(own)
        rule = _as_it_is if is_plain else _RULES.get(equation.primitive.name, _as_it_is)
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            equation.ctx.manager,
        ):
            values.update(zip(equation.outvars, rule(equation, inputs, own), strict=True))
    return list(map(read_sum, jaxpr.outvars, totals))


def _totals_by_variable(jaxpr: core.Jaxpr, totals: Sequence[Total]) -> dict[core.Var, jax.Array]:
    """The variables that can stand for their own value plus a total."""
    reads = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    readers = collections.Counter(atom for atom in reads if not _is_literal(atom))
    made = {variable for equation in jaxpr.eqns for variable in equation.outvars}
    owed = {}

    def hand_over(atoms: Sequence[Any], totals: Sequence[Total]) -> None:
        for atom, total in zip(atoms, totals, strict=False):
            if total is not None and not _is_literal(atom) and atom in made and readers[atom] == 1:
                owed[atom] = total

    hand_over(jaxpr.outvars, totals)
    for equation in reversed(jaxpr.eqns):
        if equation.primitive is either_p:  # Its first inputs are its results.
            hand_over(equation.invars, [owed.get(variable) for variable in equation.outvars])
    return owed


def _is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def _are_none(totals: Sequence[Total]) -> bool:
    return all(total is None for total in totals)


def _plus(total: Total, value: Value) -> Value:
    return value if total is None else total + value_of(value).astype(total.dtype)


def _as_it_is(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    primitive = equation.primitive
    results = primitive.bind(*map(value_of, inputs), **primitive.get_bind_params(equation.params))
    return list(map(_plus, totals, results if primitive.multiple_results else [results]))


def _cast(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    (array,), dtype = inputs, equation.params["new_dtype"].name
    cast = array.casts.get(dtype) if isinstance(array, Precast) else None
    if cast is not None and jax.typeof(cast) == equation.outvars[0].aval:
        return [_plus(totals[0], cast)]
    return _as_it_is(equation, inputs, totals)


def _on_each_cast(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    """For an equation that gives back the values of its one input."""
    if not _are_none(totals):
        return _as_it_is(equation, inputs, totals)
    return [jax.tree.map(lambda array: _as_it_is(equation, [array], totals)[0], inputs[0])]


def _addable(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    if totals[0] is None:
        return _as_it_is(equation, inputs, totals)
    return [equation.params["add_to"](totals[0], *map(value_of, inputs[1:]))]


def _either(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    """The results for one device hold their totals already. Those for several do not."""
    count, others = len(inputs), [total for total in totals if total is not None]
    places = [i for i, total in enumerate(totals) if total is not None]

    def instead(devices: int, *leaves: jax.Array) -> list[jax.Array]:
        results = equation.params["instead"](devices, *leaves[:count])
        own = dict(zip(places, leaves[count:], strict=True))
        return [_plus(own.get(i), result) for i, result in enumerate(results)]

    return either_p.bind(*map(value_of, inputs), *others, count=len(totals), instead=instead)


def _jit(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    shardings = *equation.params["in_shardings"], *equation.params["out_shardings"]
    if any(isinstance(each, jax.sharding.Sharding) for each in shardings):
        return _as_it_is(equation, inputs, totals)
    return evaluate(equation.params["jaxpr"], inputs, totals)


def _remat(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    params = equation.params
    if not params["differentiated"]:
        return _as_it_is(equation, inputs, totals)
    if params["prevent_cse"]:  # This barrier is all that is left of it by now.
        varying = {i: each for i, each in enumerate(inputs) if not isinstance(each, Precast)}
        inputs = list((dict(enumerate(inputs)) | lax.optimization_barrier(varying)).values())
    return evaluate(params["jaxpr"], inputs, totals)


def _shard_map(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    params = equation.params
    return jax.shard_map(
        lambda inputs, totals: evaluate(params["jaxpr"], inputs, totals),
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), list(params["out_specs"])),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(inputs, totals)


def _scan(equation: core.JaxprEqn, inputs: list[Value], totals: list[Total]) -> list[Value]:
    """The totals of stacked results are carried, and each step updates its own slice."""
    params = equation.params
    fixed, carry, stacks = map(list, params["ft_in"].update(inputs).unpack())
    carried, passed_on = len(carry), {}

    def step(state: Any, slices: Any) -> tuple[Any, list[Value]]:
        carry, sums, done = state
        index = params["length"] - 1 - done if params["reverse"] else done
        own = [None] * carried + jax.tree.map(
            lambda total: lax.dynamic_index_in_dim(
                total, index, keepdims=False, allow_negative_indices=False
            ),
            sums,
        )
        results = evaluate(params["jaxpr"], [*fixed, *carry, *slices], own)
        results = list(map(value_of, results))
        carry, outputs = results[:carried], results[carried:]
        # A cast that is kept for the backward pass is stacked already.
        stack_of = dict(zip(map(id, jax.tree.leaves(slices)), jax.tree.leaves(stacks), strict=True))
        passed_on.update({i: stack_of[id(y)] for i, y in enumerate(outputs) if id(y) in stack_of})
        sums = [
            None
            if total is None
            else lax.dynamic_update_index_in_dim(total, y, index, 0, allow_negative_indices=False)
            for total, y in zip(sums, outputs, strict=True)
        ]
        return (carry, sums, done + 1), outputs

    (carry, sums, _), outputs = lax.scan(
        step,
        (list(map(value_of, carry)), totals[carried:], 0),
        stacks,
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    outputs = [passed_on.get(i, y) if sums[i] is None else sums[i] for i, y in enumerate(outputs)]
    return [*map(_plus, totals, carry), *outputs]


_RULES: dict[str, Rule] = {
    "convert_element_type": _cast,
    "pvary": _on_each_cast,
    "stop_gradient": _on_each_cast,
    addable_p.name: _addable,
    either_p.name: _either,
    "jit": _jit,
    "remat2": _remat,
    "shard_map": _shard_map,
    "scan": _scan,
}
