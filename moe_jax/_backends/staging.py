"""Keeps a call whole in the traced program, for decisions that tracing makes too early.

`vmap` can then fold its axis into the rows. Lowering can choose the back end again once it is
certain of the device, and give each of several devices its own rows. Differentiation opens the
call, since what the backward pass keeps depends on the back end. `jax.custom_vmap` would not do: it
has no reverse mode, and inside a `custom_vjp` it would give every element a gradient of its own for
the weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from moe_jax._backends.base import Backend
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.device import (
    Device,
    assume_device,
    current_device,
    is_device_assumed,
    lowered_for,
)
from moe_jax._base.meshes import mesh_of


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call takes from JAX's context. JAX traces some rules after that context is gone."""

    backend: str  # As the user named it.
    device: Device
    is_assumed: bool
    precision: Any

    @classmethod
    def of(cls, backend: str, *operands: Any, mesh: Any = None) -> Self:
        device = current_device(*operands, mesh=mesh)
        return cls(backend, device, is_device_assumed(), jax.default_matmul_precision.value)

    def run[R](self, function: Callable[..., R], *arguments: Any) -> R:
        with assume_device(self.device), jax.default_matmul_precision(self.precision):
            return with_standard_promotion(function)(*arguments)

    def at_lowering(self, context: Any) -> Self:
        """With the device that the program turns out to be for."""
        module, device = context.module_context, self.device
        if not self.is_assumed:
            devices = module.backend.devices() if module.backend else ()
            device = lowered_for(context.platforms or module.platforms, devices, device)
        device = dataclasses.replace(device, is_for_export=module.lowering_parameters.for_export)
        return dataclasses.replace(self, device=device)


@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """`function(choose(), rows, shared)`, whose rows do not affect each other.

    No function may close over a traced array.
    """

    target: Target
    choose: Callable[[], Backend]  # The back end, for the current device.
    function: Callable[[Backend, Any, Any], Any]
    # If `function` is only a short cut: what gives the same from `rows` and `shared` the long way.
    # Differentiation takes that, as does a `vmap` that cannot be folded into the rows.
    long_way: Callable[[Any, Any], Any] | None = None

    def __call__(self, rows: Any, shared: Any) -> Any:
        leaves, tree = jax.tree.flatten((rows, shared))
        call = _Call(self, self.target.run(self.choose), tree, may_be_split=mesh_of(leaves).empty)
        jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(*leaves)
        results = _call_p.bind(*leaves, jaxpr=jaxpr, call=call)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    staged: Staged
    backend: Backend
    tree: Any
    may_be_split: bool  # Whether tracing saw no mesh.

    def __call__(self, *leaves: jax.Array) -> Any:
        arguments = jax.tree.unflatten(self.tree, leaves)
        return self.staged.target.run(self.staged.function, self.backend, *arguments)

    def the_long_way(self, *leaves: jax.Array) -> list[jax.Array]:
        assert self.staged.long_way is not None
        arguments = jax.tree.unflatten(self.tree, _watched(leaves, self))
        return jax.tree.leaves(self.staged.target.run(self.staged.long_way, *arguments))

    def split_among(self, devices: int, *leaves: jax.Array) -> list[jax.Array]:
        """For a mesh that only `jit`'s `in_shardings` named. XLA would gather all the rows."""
        rows, shared = jax.tree.unflatten(self.tree, leaves)
        count, by_row = len(leaves[0]), jax.P("rows")
        rows = jax.tree.map(lambda a: jnp.pad(a, ((0, -count % devices), (0, 0))), rows)
        mesh = jax.sharding.AbstractMesh((devices,), ("rows",), (jax.sharding.AxisType.Auto,))
        split = jax.shard_map(self.staged, mesh=mesh, in_specs=(by_row, jax.P()), out_specs=by_row)
        return [result[:count] for result in jax.tree.leaves(split(rows, shared))]

    def __repr__(self) -> str:
        return self.backend.name

    def at_lowering(self, context: Any) -> "_Call":
        """This call, for the device that the program turns out to be for."""
        target = self.staged.target.at_lowering(context)
        backend, traced_for = target.run(self.staged.choose), self.staged.target.device
        suits_device = not backend.has_tactics or target.device.name == traced_for.name
        if backend is self.backend and suits_device:
            return self
        return dataclasses.replace(
            self, staged=dataclasses.replace(self.staged, target=target), backend=backend
        )


def _evaluate(*leaves: jax.Array, jaxpr: Any, call: _Call) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*leaves)


def _lower(context: Any, *values: Any, jaxpr: Any, call: _Call) -> Any:
    final = call.at_lowering(context)
    function = core.jaxpr_as_fun(jaxpr) if final is call else lambda *a: jax.tree.leaves(final(*a))
    if call.may_be_split and (devices := _devices_in(context)) > 1:
        function = functools.partial(final.split_among, devices)
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


@with_standard_promotion
def _map(leaves: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Any, call: _Call) -> Any:
    rows, shared = jax.tree.unflatten(call.tree, leaves)
    count = len(jax.tree.leaves(rows))
    (size,) = {
        leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None
    }
    if size and all(axis is None for axis in axes[count:]):
        in_front = jax.vmap(lambda *a: a, tuple(axes[:count]))
        mapped = in_front(*leaves[:count])
        end_to_end = (a.reshape(-1, *a.shape[2:]) for a in mapped)
        results = call.staged(jax.tree.unflatten(jax.tree.structure(rows), end_to_end), shared)
        results = [a.reshape(*mapped[0].shape[:2], *a.shape[1:]) for a in jax.tree.leaves(results)]
    elif call.staged.long_way:
        results = jax.vmap(call.the_long_way, tuple(axes))(*leaves)
    else:
        results = jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes))(*_watched(leaves, call))
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, *, jaxpr: Any, call: _Call) -> Any:
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    function: Callable[..., Any] = call.the_long_way
    if not call.staged.long_way:
        primals, function = _watched(primals, call), core.jaxpr_as_fun(jaxpr)
        if call.may_be_split and call.backend.name != "reference":  # That has a forward mode.
            function = functools.partial(_splittable, call, function, moving)
    function, moved = _of_only(moving, function, primals)
    return jax.jvp(function, moved, [tangents[i] for i in moving])


def _of_only(
    moving: Sequence[int], function: Callable[..., Any], leaves: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`function` of the leaves at these places, and those leaves. Frozen ones get no gradient."""

    def of_moved(*moved: jax.Array) -> Any:
        return function(*(dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))).values())

    return of_moved, [leaves[i] for i in moving]


def _splittable_forward(
    call: _Call, opened: Callable[..., Any], moving: Sequence[int], *leaves: jax.Array
) -> Any:
    function, moved = _of_only(moving, opened, leaves)
    results, pull_back = jax.vjp(function, *moved)
    return _unless_split(results, call.split_among, leaves), (pull_back, leaves)


def _splittable_backward(
    call: _Call, _: Any, moving: Sequence[int], kept: Any, cotangents: Any
) -> tuple[Any, ...]:
    """What the forward pass kept has one device's shapes, so several devices must repeat it."""

    def floats(gradients: Sequence[Any]) -> list[Any]:
        return [None if g.dtype == jax.dtypes.float0 else g for g in gradients]

    def split(devices: int, leaves: Any, cotangents: Any) -> list[Any]:
        function, moved = _of_only(moving, functools.partial(call.split_among, devices), leaves)
        return floats(jax.vjp(function, *moved)[1](cotangents))

    pull_back, leaves = kept
    gradients = _unless_split(floats(pull_back(cotangents)), split, (leaves, cotangents))
    return tuple(map(dict(zip(moving, gradients, strict=True)).get, range(len(leaves))))


_splittable = jax.custom_vjp(
    lambda _, opened, __, *leaves: opened(*leaves), nondiff_argnums=(0, 1, 2)
)
_splittable.defvjp(_splittable_forward, _splittable_backward)


def _unless_split(results: Any, split: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`results` on one device, and otherwise `split(devices, *operands)`. XLA drops the other."""
    leaves, tree = jax.tree.flatten((results, operands))
    structure: Any = jax.tree.structure(results)

    def instead(devices: int, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(split(devices, *jax.tree.unflatten(tree, leaves)[1]))

    return structure.unflatten(either_p.bind(*leaves, count=structure.num_leaves, instead=instead))


def _lower_either(context: Any, *values: Any, count: int, instead: Callable[..., Any]) -> Any:
    if (devices := _devices_in(context)) == 1:
        return values[:count]
    split = functools.partial(instead, devices)
    return mlir.lower_fun(split, multiple_results=True)(context, *values)


def _devices_in(context: Any) -> int:
    """Inside a `shard_map`, the context has no count."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def _watched(leaves: Sequence[Any], call: _Call) -> list[Any]:
    """An opened call cannot change its back end, so its first integers check that it need not."""
    leaves = list(leaves)
    for i, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            leaves[i] = _watch_p.bind(leaf, call=call)
            break
    return leaves


def _refuse_another_backend(context: Any, value: Any, *, call: _Call) -> list[Any]:
    if (final := call.at_lowering(context)) is call:
        return [value]
    traced_for, device = call.staged.target.device, final.staged.target.device
    if device.is_for_export and device.name == traced_for.name:
        raise ValueError(f"moe_jax cannot export this on {call.backend.name!r}: {EXPORT_ADVICE}.")
    raise ValueError(
        f"This gradient or vmap of moe_jax was traced for {traced_for.name}, but the program is "
        f"for {device.name}, which needs other kernels. Trace it under jax.set_mesh or "
        "jax.default_device, so that the device is known from the start, or pass backend='xla'."
    )


EXPORT_ADVICE = (
    "jax.export refuses Triton's calls unless told otherwise. To keep them, pass backend='triton' "
    "to moe_jax, and to jax.export pass "
    "disabled_checks=[jax.export.DisabledSafetyCheck.custom_call('triton_kernel_call_ffi')]"
)

_call_p = core.Primitive("moe_call")
_call_p.multiple_results = True
_call_p.def_impl(_evaluate)
_call_p.def_effectful_abstract_eval(lambda *_, jaxpr, call: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _map
ad.primitive_jvps[_call_p] = _differentiate

_watch_p = core.Primitive("moe_watch")
_watch_p.def_impl(lambda array, call: array)
_watch_p.def_abstract_eval(lambda array, call: array)
mlir.register_lowering(_watch_p, _refuse_another_backend)
batching.defvectorized(_watch_p)


either_p = core.Primitive("moe_either")
either_p.multiple_results = True
either_p.def_impl(lambda *leaves, count, instead: leaves[:count])
either_p.def_abstract_eval(lambda *leaves, count, instead: leaves[:count])
mlir.register_lowering(either_p, _lower_either)
# Transformed further, it keeps the results that it has, which are right on any number of devices.
for _rules in batching.primitive_batchers, ad.primitive_jvps:
    _rules[either_p] = lambda leaves, others, count, instead: (leaves[:count], others[:count])
