import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from moe_jax import dequantize, grouped_matmul, grouped_matmul_general, quantize
from tests.support.data import assert_close, normal
from tests.support.grouped import (
    OUTER,
    PLAIN,
    TRANSPOSED,
    Numbers,
    assert_all_close,
    both_passes,
    widened,
)
from tests.support.marks import slow_except
from tests.support.targets import (
    CARD,
    INTERPRETED_SLOW,
    TRITON,
    TRITON_CARD,
    needs_triton,
    on,
    slowly_interpreted,
    triton_interpreted,
    with_reference,
)

DTYPES = [
    ("float32", "float32", None),
    ("bfloat16", "bfloat16", "float32"),
    ("float32", "bfloat16", "bfloat16"),
    ("bfloat16", "float16", None),
    ("bfloat16", "int8", None),
    ("int8", "int8", None),
    ("int8", "int8", "int32"),
    ("int8", "int16", "float32"),
    ("float8_e4m3fn", "float8_e5m2", "bfloat16"),
]


def small_integers(seed, shape, dtype):
    return jnp.asarray(np.random.default_rng(seed).integers(-7, 8, shape).astype(jnp.dtype(dtype)))


def check(backend, rows, sizes, depth=128, columns=192, dtype=jnp.bfloat16, meant_sizes=None):
    lhs, rhs = normal(0, (rows, depth), dtype), normal(1, (len(sizes), depth, columns), dtype)
    y = grouped_matmul(lhs, rhs, np.array(sizes), backend=backend)
    exact = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    assert y.dtype == dtype
    assert_close(y, jax.lax.ragged_dot(*exact, jnp.array(meant_sizes or sizes)))


@with_reference
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(16, [8, 0, 8, 0]), (90, [3, 70, 10]), (450, [131, 310]), (1, [1])],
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


def test_no_groups():
    y = grouped_matmul(jnp.ones((3, 4)), jnp.ones((0, 4, 2)), jnp.zeros(0, int))
    np.testing.assert_array_equal(y, np.zeros((3, 2)))


def test_while_debugging():
    operands = jnp.array([[1.0], [jnp.inf]]), jnp.zeros((1, 1, 1))
    with jax.disable_jit():
        assert not grouped_matmul(*operands, [1]).any()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        grouped_matmul(*operands, [2])


def test_no_rows(backend):
    y = grouped_matmul(normal(0, (0, 64)), normal(1, (2, 64, 64)), [0, 0], backend=backend)
    assert y.shape == (0, 64)


@with_reference
@pytest.mark.parametrize("offset", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_offset_leaves_the_other_groups_rows_zero_in_both_passes(backend, offset):
    sizes, own = jnp.array([17, 3, 20, 6]), slice(offset, offset + 2)
    lhs, whole, d_out = normal(0, (50, 64)), normal(1, (4, 64, 64)), normal(2, (50, 64))
    ours = functools.partial(grouped_matmul, group_sizes=sizes, backend=backend)

    def theirs(lhs, rhs):
        return jax.lax.ragged_dot(lhs, jnp.zeros(whole.shape).at[own].set(rhs), sizes)

    @jax.jit
    def actual(offset):
        spoiled = lhs.at[:17].set(jnp.nan)
        return both_passes(functools.partial(ours, group_offset=offset), spoiled, whole[own], d_out)

    assert_all_close(actual(offset), both_passes(theirs, *widened(lhs, whole[own], d_out)))


@pytest.mark.parametrize(("offset", "expected"), [(-1, [2, 0, 0]), (2, [0, 0, 1]), (2**31 - 1, 0)])
def test_groups_that_a_traced_offset_invents_are_empty(offset, expected):
    rhs = jnp.array([[[1.0]], [[2.0]]])
    y = jax.jit(lambda o: grouped_matmul(jnp.ones((3, 1)), rhs, [1, 1, 1], group_offset=o))
    np.testing.assert_array_equal(y(jnp.array([offset]))[:, 0], expected)


@pytest.mark.parametrize("seed", slow_except(range(40), *range(6)))
def test_random_shapes_and_options_match_jax(seed):
    rng = np.random.default_rng(seed)
    (rows, depth, columns), groups = rng.integers(1, 40, 3), rng.integers(1, 6)
    sizes = jnp.asarray(rng.multinomial(rng.integers(rows + 1), np.ones(groups) / groups))
    lhs_order, is_outer = rng.permutation(2), seed % 3 == 2
    shape = (rows, columns) if is_outer else (groups, depth, columns)
    rhs_order = rng.permutation(len(shape))
    left, right = np.argsort(lhs_order).tolist(), np.argsort(rhs_order).tolist()
    summed = ([left[0]], [right[0]]) if is_outer else ([left[1]], [right[1]])
    numbers = Numbers((summed, ([], [])), left[:1], [] if is_outer else right[:1])
    *dtypes, result = DTYPES[rng.integers(len(DTYPES))]
    lhs = small_integers(seed, (rows, depth), dtypes[0]).transpose(lhs_order)
    rhs = small_integers(seed + 1, shape, dtypes[1]).transpose(rhs_order)
    options = numbers, [None, "highest", ("high", "default")][rng.integers(3)], result

    actual = grouped_matmul_general(
        lhs, rhs, sizes, *options, backend=["xla", "reference"][seed % 2]
    )
    expected = jax.eval_shape(lambda: jax.lax.ragged_dot_general(lhs, rhs, sizes, *options))
    exact = jax.lax.ragged_dot_general(*widened(lhs, rhs), sizes, numbers)
    assert actual.dtype == expected.dtype
    whole = exact.astype(jnp.int32) if actual.dtype == jnp.int8 else exact  # It wraps around.
    np.testing.assert_array_equal(actual, whole.astype(actual.dtype))


def dtypes_on(backend, lhs_dtype, rhs_dtype, result, numbers):
    """Every sum is exact, so the results must be equal."""
    shape = {PLAIN: (3, 128, 192), TRANSPOSED: (3, 192, 128), OUTER: (150, 192)}[numbers]
    lhs, rhs = small_integers(0, (150, 128), lhs_dtype), small_integers(1, shape, rhs_dtype)
    sizes = jnp.array([131, 0, 9])
    actual = grouped_matmul_general(lhs, rhs, sizes, numbers, None, result, backend=backend)
    exact = jax.lax.ragged_dot_general(*widened(lhs, rhs), sizes, numbers, "highest")
    np.testing.assert_array_equal(actual, exact.astype(result), strict=True)


@on("interpreted", CARD, *TRITON)
@pytest.mark.parametrize(
    "case",
    slow_except(
        [
            ("int8", "int8", "int32", TRANSPOSED),
            ("int8", "int8", "float32", PLAIN),
            ("int8", "int8", "bfloat16", PLAIN),
            ("float8_e4m3fn", "float8_e4m3fn", "bfloat16", TRANSPOSED),
            ("float8_e5m2", "float8_e4m3fn", "float32", PLAIN),
            ("int8", "bfloat16", "bfloat16", PLAIN),
            ("float16", "float16", "float32", TRANSPOSED),
            ("bfloat16", "int8", "float32", OUTER),
        ],
        ("int8", "int8", "int32", TRANSPOSED),
    ),
    ids=lambda case: "-".join(case[:3]),
)
def test_other_dtypes_run_in_the_kernels(backend, case):
    dtypes_on(backend, *case)


@on(*TRITON)
@pytest.mark.parametrize(
    "case",
    [
        ("bfloat16", "int8", "bfloat16", PLAIN),
        ("bfloat16", "float8_e4m3fn", "float32", TRANSPOSED),
        ("float32", "int8", "float32", TRANSPOSED),
        ("bfloat16", "float32", "float32", PLAIN),
        ("float32", "float16", "float16", TRANSPOSED),
        ("int8", "int8", "int32", OUTER),
        ("float8_e4m3fn", "float8_e5m2", "float32", OUTER),
    ],
    ids=lambda case: "-".join(case[:3]),
)
def test_triton_also_widens_matrices_and_turns_8_bit_rows(backend, case):
    dtypes_on(backend, *case)


@needs_triton
@pytest.mark.slow
def test_so_does_a_card_without_fp8():
    with triton_interpreted("A100"):
        dtypes_on("triton", "float8_e5m2", "float8_e4m3fn", "float32", PLAIN)


@slowly_interpreted
def test_int32_sums_keep_bits_that_float32_would_lose(backend):
    lhs, rhs = jnp.full((3, 1152), 127, jnp.int8), jnp.full((1, 1152, 64), -127, jnp.int8)
    y = grouped_matmul(lhs.at[:, 0].set(0), rhs, [3], None, jnp.int32, backend=backend)
    np.testing.assert_array_equal(y, -1151 * 127**2)


@slowly_interpreted
def test_a_float32_result_keeps_a_float32_gradient(backend):
    """Neighbouring rows and columns cancel, but for a part that bfloat16 would round away."""
    lhs, rhs = jnp.ones((4, 64), jnp.bfloat16), jnp.ones((1, 64, 64), jnp.bfloat16)
    signs = (-1.0) ** (jnp.arange(4)[:, None] + jnp.arange(64))
    multiply = functools.partial(grouped_matmul, group_sizes=[4], backend=backend)
    multiply = functools.partial(multiply, preferred_element_type=jnp.float32)
    y, d_lhs, d_rhs = both_passes(multiply, lhs, rhs, signs + 2.0**-14)
    assert (y.dtype, d_lhs.dtype, d_rhs.dtype) == (jnp.float32, jnp.bfloat16, jnp.bfloat16)
    np.testing.assert_array_equal(d_lhs, 64 * 2.0**-14)
    np.testing.assert_array_equal(d_rhs, 4 * 2.0**-14)


@on(INTERPRETED_SLOW, CARD, *TRITON)
def test_float32_rows_keep_all_their_bits_at_the_highest_precision(backend):
    lhs, identity = normal(0, (5, 64), jnp.float32), jnp.eye(64, dtype=jnp.bfloat16)[None]
    y = grouped_matmul(lhs, identity, [5], "highest", backend=backend)
    np.testing.assert_allclose(y, lhs, rtol=2.0**-22)


@pytest.mark.parametrize(
    ("precision", "seen"),
    [
        ("BF16_BF16_F32", 1.0),
        (jax.lax.DotAlgorithmPreset.F16_F16_F32, 1 + 2.0**-9),
        (jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), 1.0),
        (jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6, 1 + 2.0**-9 + 2.0**-20),
        ([jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGHEST], 1 + 2.0**-9 + 2.0**-20),
    ],
    ids=str,
)
@on("xla", "reference")
def test_a_dot_algorithm_rounds_the_operands_of_both_passes(backend, precision, seen):
    x = jnp.full((1, 1), 1 + 2.0**-9 + 2.0**-20)
    multiply = functools.partial(grouped_matmul, group_sizes=[1], precision=precision)
    y, d_lhs, _ = both_passes(
        functools.partial(multiply, backend=backend), x, jnp.ones((1, 1, 1)), x
    )
    assert (y.dtype, y.item(), d_lhs.item()) == (jnp.float32, seen, seen)


@slowly_interpreted
def test_forward_mode_and_second_derivatives(backend):
    operands, sizes = (normal(0, (20, 64)), normal(1, (2, 64, 64), scale=1 / 8)), jnp.array([7, 11])
    tangents = normal(2, (20, 64)), normal(3, (2, 64, 64), scale=1 / 8)

    def derivatives(multiply, operands, tangents):
        gradient = jax.grad(lambda *a: jnp.square(multiply(*a, sizes)).sum(), (0, 1))
        twice = jax.grad(lambda *a: jnp.vdot(gradient(*a)[1], tangents[1]))(*operands)
        forward = jax.jvp(lambda *a: multiply(*a, sizes), operands, tangents)[1]
        return forward, *jax.jvp(gradient, operands, tangents)[1], twice

    def dense(lhs, rhs, sizes):  # `ragged_dot` has no gradient of a gradient.
        members = jax.nn.one_hot(jnp.searchsorted(sizes.cumsum(), jnp.arange(20), "right"), 2)
        return jnp.einsum("mg,mk,gkn->mn", members, lhs, rhs)

    ours = functools.partial(derivatives, functools.partial(grouped_matmul, backend=backend))
    expected = derivatives(dense, widened(*operands), widened(*tangents))
    assert_all_close(jax.jit(ours)(operands, tangents), expected, 1e-2)


@pytest.mark.parametrize("numbers", [TRANSPOSED, OUTER], ids=["transposed", "outer"])
@pytest.mark.slow
def test_the_other_forms_have_gradients(numbers):
    lhs, sizes = normal(0, (9, 5), jnp.float32), jnp.array([2, 6])
    rhs = normal(1, (9, 4) if numbers is OUTER else (2, 4, 5), jnp.float32)
    multiply = jax.jit(lambda *a: grouped_matmul_general(*a, sizes, numbers))
    with jax.enable_x64():
        check_grads(multiply, (lhs.astype(float), rhs.astype(float)), order=2)


def test_a_tangent_passes_straight_through_a_formats_rounding():
    lhs, rhs = normal(0, (4, 64), jnp.float32), quantize(normal(1, (1, 64, 8)), "fp8")
    _, tangent = jax.jvp(lambda lhs: grouped_matmul(lhs, rhs, [4]), (lhs,), (lhs,))
    assert_close(tangent, lhs @ dequantize(rhs)[0])


@pytest.mark.slow
def test_a_vmap_of_gradients_and_of_matrices():
    lhs, rhs = normal(0, (3, 6, 4), jnp.float32), normal(1, (2, 3, 4, 5), jnp.float32)
    sizes = jnp.array([[1, 2, 3], [0, 6, 0], [2, 0, 1]])

    def gradients(lhs, rhs, sizes):
        multiply = functools.partial(grouped_matmul, group_sizes=sizes, group_offset=1)
        return both_passes(multiply, lhs, rhs, jnp.ones((6, 5)))

    for axis in 1, None:
        mapped = jax.vmap(gradients, (0, axis, 0))(lhs, rhs if axis else rhs[:, 0], sizes)
        for i in range(3):
            expected = gradients(lhs[i], rhs[:, i if axis else 0], sizes[i])
            assert_all_close([each[i] for each in mapped], expected)


def test_float64_is_summed_in_float64():
    with jax.enable_x64():
        lhs = jnp.array([[1.0, 2.0**-40]])
        assert grouped_matmul(lhs, jnp.ones((1, 2, 1)), [1]).item() == 1 + 2.0**-40


def test_only_the_default_reduction_order_is_taken():
    operands = jnp.ones((2, 1)), jnp.full((1, 1, 1), 3.0), jnp.array([1])
    assert grouped_matmul(*operands, reduction_order=None).tolist() == [[3.0], [0.0]]
    with pytest.raises(NotImplementedError, match="reduction_order must be None, but got 'tree'"):
        grouped_matmul(*operands, reduction_order="tree")
