"""Under `shard_map`, an array's type says which mesh axes it varies over."""

from typing import Any

import jax


def vary_like(tree: Any, models: Any) -> Any:
    """Types each array in `tree` as varying over every axis that one in `models` varies over."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(models)))

    def widen(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - _varying_axes(array), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(widen, tree)


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying
