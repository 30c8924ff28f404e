"""Keeps a call whole in the traced program, for two decisions that tracing makes too early.

`vmap` can then fold its axis into the rows, and lowering can choose the back end again, once it is
certain of the device. Differentiation opens the call, since what the backward pass keeps depends
on the back end. `jax.custom_vmap` would do for neither: it has no reverse mode, and inside a
`custom_vjp` it would give every element a gradient of its own for the weights.
"""

import dataclasses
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

# Takes a function of rows, and rows with a leading axis more. Does what `vmap` would, in one call.
type Fold = Callable[[Callable[[Any], Any], Any], Any]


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


def end_to_end(function: Callable[[Any], Any], rows: Any) -> Any:
    """The `Fold` for a function whose rows do not affect each other."""
    lengths = jax.tree.leaves(rows)[0].shape[:2]
    results = function(jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), rows))
    return jax.tree.map(lambda a: a.reshape(*lengths, *a.shape[1:]), results)


@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """`function(choose(), rows, shared)`. Neither function may close over a traced array."""

    target: Target
    choose: Callable[[], Backend]  # The back end, for the current device.
    function: Callable[[Backend, Any, Any], Any]
    fold: Fold = end_to_end

    def __call__(self, rows: Any, shared: Any) -> Any:
        leaves, tree = jax.tree.flatten((rows, shared))
        call = _Call(self, self.target.run(self.choose), tree)
        jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(*leaves)
        results = _call_p.bind(*leaves, jaxpr=jaxpr, call=call)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    staged: Staged
    backend: Backend
    tree: Any

    def __call__(self, *leaves: jax.Array) -> Any:
        arguments = jax.tree.unflatten(self.tree, leaves)
        return self.staged.target.run(self.staged.function, self.backend, *arguments)

    def __repr__(self) -> str:
        return self.backend.name

    def at_lowering(self, context: Any) -> "_Call":
        """This call, for the device that the program turns out to be for."""
        module, target = context.module_context, self.staged.target
        device = target.device
        if not target.is_assumed:
            devices = module.backend.devices() if module.backend else ()
            device = lowered_for(context.platforms or module.platforms, devices, device)
        device = dataclasses.replace(device, is_for_export=module.lowering_parameters.for_export)
        target = dataclasses.replace(target, device=device)
        backend = target.run(self.staged.choose)
        suits_device = not backend.has_tactics or device.name == self.staged.target.device.name
        if backend is self.backend and suits_device:
            return self
        return _Call(dataclasses.replace(self.staged, target=target), backend, self.tree)


def _evaluate(*leaves: jax.Array, jaxpr: Any, call: _Call) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*leaves)


def _lower(context: Any, *values: Any, jaxpr: Any, call: _Call) -> Any:
    final = call.at_lowering(context)
    function = core.jaxpr_as_fun(jaxpr) if final is call else lambda *a: jax.tree.leaves(final(*a))
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _map(leaves: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Any, call: _Call) -> Any:
    rows, shared = jax.tree.unflatten(call.tree, leaves)
    count = len(jax.tree.leaves(rows))
    (size,) = {
        leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None
    }
    if size and all(axis is None for axis in axes[count:]):
        in_front = jax.vmap(lambda *a: a, tuple(axes[:count]))
        rows = jax.tree.unflatten(jax.tree.structure(rows), in_front(*leaves[:count]))
        fold = with_standard_promotion(call.staged.fold)
        results = jax.tree.leaves(fold(lambda rows: call.staged(rows, shared), rows))
    else:
        results = jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes))(*_watched(leaves, call))
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, *, jaxpr: Any, call: _Call) -> Any:
    primals = _watched(primals, call)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def function(*moved: jax.Array) -> Any:
        arguments = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
        return core.jaxpr_as_fun(jaxpr)(*arguments.values())

    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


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
