"""Gathers and scatters in which an index outside the array means "no row".

JAX's own modes for that would be reported as faults by `checkify`.
"""

import jax
import jax.numpy as jnp


def take(array: jax.Array, rows: jax.Array, fill: int = 0) -> jax.Array:
    """`array[rows]`, with `fill` for rows that are negative or past the end."""
    is_row = (rows >= 0) & (rows < len(array))
    # Not one row for all of them: the gradient adds a zero to each, and those would queue up.
    spare = jnp.arange(rows.size, dtype=rows.dtype).reshape(rows.shape) % len(array)
    taken = array[jnp.where(is_row, rows, spare)]
    return jnp.where(
        is_row.reshape(rows.shape + (1,) * (array.ndim - 1)), taken, jnp.asarray(fill, array.dtype)
    )


def from_each_row(matrix: jax.Array, columns: jax.Array) -> jax.Array:
    """`jnp.take_along_axis(matrix, columns, 1)`, on which `checkify` fails. Columns are clipped."""
    return matrix[jnp.arange(len(matrix))[:, None], columns.clip(0, matrix.shape[1] - 1)]


def pick(values: jax.Array, ids: jax.Array) -> jax.Array:
    """For each id, that entry of the last axis, or 0. To index, XLA would gather every shard."""
    return jnp.where(ids[..., None] == jnp.arange(values.shape[-1]), values, 0).sum(-1)


def place(values: jax.Array, places: jax.Array, size: int, fill: int = 0) -> jax.Array:
    """A vector of `size` with each value at its place, if it has one, and `fill` elsewhere."""
    return jnp.full(size + 1, fill, values.dtype).at[_or_spare(places, size)].set(values)[:size]


def count(places: jax.Array, size: int) -> jax.Array:
    """How often each of `size` places is named."""
    return jnp.zeros(size + 1, jnp.int32).at[_or_spare(places, size)].add(1)[:size]


def _or_spare(places: jax.Array, size: int) -> jax.Array:
    return jnp.where((places >= 0) & (places < size), places, size)
