"""Runs the one-device pipeline when its operands live on a mesh."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from moe_jax._base.context import warn_once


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
        everywhere = jax.shard_map(
            function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes
        )
        return everywhere(*operands)

    return jax.jit(replicated)(*operands)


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
