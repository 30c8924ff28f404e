"""Keeps XLA from computing a row differently as the batch changes.

XLA picks the order of a matmul or a sum by its shape. By what it fuses, it also decides whether a
product joins the next addition, and whether a rounding happens at all.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def pinned(tree: Any) -> Any:
    """These very values: nothing before them is fused with anything after them."""
    # One at a time, or an array with no gradient would get one from its neighbours.
    return jax.tree.map(lax.optimization_barrier, tree)


def sum_in_order(values: jax.Array, axis: int) -> jax.Array:
    """For a short axis."""
    return functools.reduce(jnp.add, jnp.unstack(pinned(values), axis=axis))


def in_fixed_chunks(
    function: Callable[[Any, Any], Any], rows: Any, shared: Any, height: int, unroll: int = 1
) -> Any:
    """`function(rows, shared)`, by one program that always sees `height` rows. No gradient."""
    rows, shared = lax.stop_gradient((rows, shared))
    count = len(jax.tree.leaves(rows)[0])

    def cut(array: jax.Array) -> jax.Array:
        padding = [(0, -count % height)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-(-count // height), height, *array.shape[1:])

    def run(_: None, chunk: Any) -> tuple[None, Any]:
        # Behind one barrier, or XLA would join the matmuls of unrolled chunks.
        return None, pinned(function(*lax.optimization_barrier((chunk, shared))))

    _, results = lax.scan(run, None, jax.tree.map(cut, rows), unroll=unroll)
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2)[:count], results)
