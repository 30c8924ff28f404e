"""Shapes, and under `shard_map` the mesh axes that an array's type says it varies over."""

from typing import Any

import jax
from jax.typing import DTypeLike


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def shaped(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Stands for an output, in a tuple whose fields are typed as arrays."""
    return jax.ShapeDtypeStruct(shape, dtype)


def vary_like(tree: Any, models: Any) -> Any:
    """Types each array in `tree` as varying over every axis that one in `models` varies over."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(models)))

    def widen(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(array), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(widen, tree)


def varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying
