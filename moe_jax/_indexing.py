"""Gathers in which a negative index means "no row"."""

import jax


def take(array: jax.Array, rows: jax.Array, fill: int = 0) -> jax.Array:
    """`array[rows]`, with `fill` for rows that are negative or past the end."""
    return array.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
