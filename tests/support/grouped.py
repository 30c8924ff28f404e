"""For comparing `grouped_matmul` with JAX's own."""

import jax
import jax.numpy as jnp

from tests.support.data import assert_close

Numbers = jax.lax.RaggedDotDimensionNumbers
PLAIN = Numbers((([1], [1]), ([], [])), [0], [0])
TRANSPOSED = Numbers((([1], [2]), ([], [])), [0], [0])
OUTER = Numbers((([0], [0]), ([], [])), [0], [])


def widened(*arrays):
    return tuple(array.astype(jnp.float32) for array in arrays)


def both_passes(multiply, lhs, rhs, d_out):
    y, pull_back = jax.vjp(multiply, lhs, rhs)
    return y, *pull_back(d_out)


def assert_all_close(actual, expected, tolerance=None):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, tolerance)
