import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax import grouped_matmul
from tests.support.data import assert_close, normal
from tests.support.targets import (
    CARD,
    TRITON_CARD,
    TRITON_INTERPRETED,
    on,
    slowly_interpreted,
    with_reference,
)


def check(backend, rows, sizes, depth=128, columns=192, dtype=jnp.bfloat16, meant_sizes=None):
    lhs, rhs = normal(0, (rows, depth), dtype), normal(1, (len(sizes), depth, columns), dtype)
    y = grouped_matmul(lhs, rhs, np.array(sizes), backend=backend)
    exact = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    assert y.dtype == dtype
    assert_close(y, jax.lax.ragged_dot(*exact, jnp.array(meant_sizes or sizes)))


@with_reference
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(16, [8, 0, 8, 0]), (90, [3, 70, 10]), (300, [131, 160]), (1, [1])],
    ids=["decode", "medium", "large", "one row"],
)
def test_matches_ragged_dot(backend, rows, sizes):
    check(backend, rows, sizes)


@on("xla", CARD, TRITON_CARD)
@pytest.mark.slow
def test_many_tiles_in_float16(backend):
    check(backend, 9000, [4001, 0, 1, 3000, 1500], 320, 2880, jnp.float16)


@slowly_interpreted
@settings(max_examples=8)
@given(sizes=st.lists(st.integers(0, 20), min_size=4, max_size=4))
def test_any_sizes(backend, sizes):
    check(backend, 50, sizes, 64, 64)


@with_reference
def test_sizes_out_of_range_are_cut_off(backend):
    check(backend, 16, [-4, 5, 2**31 - 1, 2**40], meant_sizes=[0, 5, 11, 0])


@with_reference
def test_rows_after_the_last_group_are_zero_even_if_nan(backend):
    lhs, rhs = (
        normal(0, (16, 128)).at[5:].set(jnp.nan),
        normal(1, (4, 128, 192)).at[1:].set(jnp.nan),
    )
    y = grouped_matmul(lhs, rhs, jnp.array([5, 0, 0, 0]), backend=backend)
    assert jnp.isfinite(y).all()
    np.testing.assert_array_equal(y[5:], 0)


def test_no_rows(backend):
    y = grouped_matmul(normal(0, (0, 64)), normal(1, (2, 64, 64)), [0, 0], backend=backend)
    assert y.shape == (0, 64)


@on("xla", TRITON_INTERPRETED, TRITON_CARD)
def test_a_float32_result_is_not_rounded_to_the_operands_dtype(backend):
    lhs, rhs, sizes = normal(0, (40, 128)), normal(1, (3, 128, 64)), jnp.array([7, 0, 30])
    d_out = normal(2, (40, 64), jnp.float32)

    def both_passes(multiply, *operands):
        y, pull_back = jax.vjp(lambda *a: multiply(*a, sizes, None, jnp.float32), *operands)
        return y, *pull_back(d_out)

    actual = both_passes(functools.partial(grouped_matmul, backend=backend), lhs, rhs)
    expected = both_passes(jax.lax.ragged_dot, lhs.astype(jnp.float32), rhs.astype(jnp.float32))
    assert [array.dtype for array in actual] == [jnp.float32, jnp.bfloat16, jnp.bfloat16]
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_takes_ragged_dots_other_arguments():
    operands = normal(0, (9, 10)), normal(1, (2, 10, 7)), jnp.array([4, 5])
    arguments = *operands, (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST), jnp.float32
    y = grouped_matmul(*arguments)
    assert y.dtype == jnp.float32
    assert_close(y, jax.lax.ragged_dot(*arguments))
