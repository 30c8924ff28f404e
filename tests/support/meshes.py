import math
import re

import jax
from jax.sharding import AxisType

import moe_jax
from moe_jax._parallel.dispatch import STRATEGIES

__all__ = ["STRATEGIES", "collectives_in", "make_mesh", "parallel_over", "roles_of"]


def make_mesh(axis_type=AxisType.Auto, devices=None, **sizes):
    """Each axis is named after its role: data, fsdp, expert or tensor."""
    devices = (devices or jax.devices("cpu"))[: math.prod(sizes.values())]
    return jax.make_mesh((*sizes.values(),), (*sizes,), (axis_type,) * len(sizes), devices=devices)


def roles_of(mesh):
    return {f"{name}_axis": name for name in mesh.axis_names}


def parallel_over(dispatch="auto", capacity_factor=None, **sizes):
    mesh = make_mesh(**sizes)
    return moe_jax.Parallel(
        mesh, dispatch=dispatch, capacity_factor=capacity_factor, **roles_of(mesh)
    )


def collectives_in(compiled):
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    return set(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))
