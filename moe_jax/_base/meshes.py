"""Finds the mesh that operands live on, and runs a function on each of its devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax._src.core import get_axis_env  # The library's only private import from JAX.
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from moe_jax._base.context import warn_once
from pallas_kernels.contract import vary_like, varying_axes


def on_whole_arrays(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls `function`, with every device of the mesh, if there is one, doing all the work.

    XLA cannot split a kernel among devices, and an explicitly sharded array cannot be sorted.
    """
    mesh, axes = mesh_of(operands), global_axes(*operands)
    if not axes:
        return function(*operands)
    if (devices := math.prod(mesh.shape[axis] for axis in axes)) > 1:
        warn_once(
            f"moe_jax gathers its operands and repeats its work on each of {devices} devices. "
            "To split the work, pass parallel=moe_jax.Parallel(...), or call it in jax.shard_map."
        )

    def replicated(*operands: Any) -> Any:
        if mesh.explicit_axes:
            operands = jax.reshard(operands, NamedSharding(mesh, jax.P()))
        return over_open_axes(function, mesh, jax.P(), jax.P())(*operands)

    return jax.jit(replicated)(*operands)


def over_open_axes(
    function: Callable[..., Any], mesh: Mesh | AbstractMesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """`jax.shard_map` over the axes that are not manual yet.

    JAX's tracking of varying axes fails under a `vmap` with an `spmd_axis_name`, and in gradients
    of one `shard_map` inside another. So this one does without it there, and hides from the inner
    function how its operands vary along the outer axes.
    """
    mapped = jax.shard_map(
        function,
        mesh=None if jax.sharding.get_abstract_mesh().axis_names else mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=not (mesh.manual_axes or mapped_axes()),
    )

    def nested(*operands: Any) -> Any:
        outer = frozenset().union(*map(varying_axes, jax.tree.leaves(operands)))
        hide, show = (functools.partial(_retype_p.bind, axes=a) for a in (frozenset(), outer))
        return jax.tree.map(show, mapped(*jax.tree.map(hide, vary_like(operands, operands))))

    return jax.jit(nested) if mesh.manual_axes else mapped


def shard_like(array: jax.Array, model: jax.Array, *, last_axis: bool = False) -> jax.Array:
    """Gives `array` the explicit sharding of `model`'s leading axes, or of all its axes."""
    sharding = jax.typeof(model).sharding
    if not any(sharding.spec):
        return array
    spec = tuple(sharding.spec)[: model.ndim if last_axis else model.ndim - 1]
    return jax.reshard(array, NamedSharding(sharding.mesh, jax.P(*spec)))


def global_axes(*operands: Any) -> set[str]:
    """The axes of the operands' mesh that no `shard_map` has made manual."""
    mesh = mesh_of(operands)
    return set(mesh.axis_names) - set(mesh.manual_axes)


def mesh_of(operands: Any) -> AbstractMesh:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(operands)]
    return functools.reduce(
        lambda found, mesh: mesh if found.empty else found, meshes, jax.sharding.get_abstract_mesh()
    )


def mapped_axes() -> set[str]:
    """The mesh axes that an enclosing `vmap` has taken as its `spmd_axis_name`."""
    refuse_explicit_vmap("It takes any leading axes, so call it without the vmap.")
    return set(get_axis_env().spmd_axis_names)


def refuse_explicit_vmap(advice: str) -> None:
    if explicit := sorted(get_axis_env().explicit_mesh_axis_names):
        raise ValueError(
            f"moe_jax cannot run under a vmap whose axis is split over the Explicit {explicit}. "
            f"{advice} Or make that mesh axis Auto, and give it to vmap as spmd_axis_name."
        )


def _retyped(aval: Any, *, axes: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


# Changes only which axes an array's type says that it varies over.
_retype_p = core.Primitive("moe_retype")
_retype_p.def_abstract_eval(_retyped)
mlir.register_lowering(_retype_p, lambda _, value, axes: [value])
batching.defvectorized(_retype_p)
ad.deflinear2(
    _retype_p, lambda dy, x, axes: [_retype_p.bind(dy, axes=x.aval.manual_axis_type.varying)]
)
