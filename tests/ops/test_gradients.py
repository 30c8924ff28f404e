"""Every back end's gradients, against autodiff of the dense reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._experts.activations import ACTIVATIONS, resolve_activation
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.targets import (
    CARD,
    INTERPRETED_SLOW,
    TRITON,
    TRITON_CARD,
    on,
    on_kernels,
    slowly_interpreted,
)


@functools.partial(jax.jit, static_argnames=("backend", "activation", "weight_input"))
def gradients(x, ids, weights, experts, backend, activation="swiglu", weight_input=False):
    def layer(x, weights, experts):
        return moe_jax.apply_experts(x, ids, weights, experts, activation, weight_input, backend)

    y, pull_back = jax.vjp(layer, x, weights, experts)
    is_padding = (ids < 0).all(1, keepdims=True)
    return y, *pull_back(jnp.where(is_padding, jnp.nan, normal(9, y.shape)).astype(y.dtype))


def widened(tree):
    return jax.tree.map(
        lambda a: a.astype(jnp.float32) if a.dtype in (jnp.bfloat16, jnp.float16) else a, tree
    )


def assert_all_close(actual, expected, tolerance):
    """Matrix by matrix, so that one expert's error cannot hide behind the others."""
    for mine, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if wanted.dtype != jax.dtypes.float0:
            shape = len(wanted) if wanted.ndim == 3 else 1, -1
            assert_close(mine.reshape(shape), wanted.reshape(shape), tolerance)


def check(backend, x, ids, weights, experts, **options):
    actual = gradients(x, ids, weights, experts, backend, **options)
    expected = gradients(*widened((x, ids, weights, experts)), "reference", **options)
    tolerances = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
    assert_all_close(actual, expected, tolerances[x.dtype.name])
    return actual


@on("xla", *TRITON)
@pytest.mark.parametrize("weight_input", [False, True])
def test_in_float32(backend, weight_input):
    experts = random_experts(5, dtype=jnp.float32, bias=True)
    x = normal(0, (9, 64), jnp.float32)
    check(backend, x, *random_routes(9, 4, 2), experts, weight_input=weight_input)


@on(INTERPRETED_SLOW, CARD)
def test_an_inner_width_that_is_no_multiple_of_64(backend):
    check(
        backend, normal(0, (9, 64)), *random_routes(9, 2, 2), random_experts(2, 64, 96, bias=True)
    )


@slowly_interpreted
def test_on_sizes_that_no_tile_divides(backend):
    experts = random_experts(2, 192, 320, bias=True)
    check(backend, normal(0, (70, 192)), *random_routes(70, 2, 2), experts)


@pytest.mark.slow
def test_arguments_that_round_to_the_clamp_keep_their_slope(backend):
    operands = normal(0, (100, 64), scale=4), *random_routes(100, 2, 1), random_experts(2)
    check(backend, *operands, activation=moe_jax.ClampedSwiGLU())


@pytest.mark.slow
def test_in_float16_with_the_weight_on_the_input(backend):
    experts, (ids, weights) = (
        random_experts(2, dtype=jnp.float16, bias=True),
        random_routes(9, 2, 2),
    )
    weights[0, 0], ids[1, 1] = 0, -1
    check(backend, normal(0, (9, 64), jnp.float16), ids, weights, experts, weight_input=True)


@pytest.mark.parametrize(
    "activation",
    [*list(ACTIVATIONS)[1:], moe_jax.ClampedSwiGLU(limit=1.3)],
    ids=lambda a: str(a)[:13],
)
@pytest.mark.slow
@pytest.mark.ci_sample("xla-*", "triton_*", "interpreted-Clamped*")
def test_activations_with_no_routing_weights(backend, activation):
    experts = random_experts(2, gated=resolve_activation(activation).is_gated, bias=True)
    check(
        backend,
        normal(0, (20, 64)),
        random_routes(20, 2, 1)[0],
        None,
        experts,
        activation=activation,
    )


@on(CARD, TRITON_CARD)
def test_many_tiles_and_bit_equal_repeats(backend):
    operands = normal(0, (3000, 1472)), *random_routes(3000, 16, 4), random_experts(16, 1472, 832)
    first = check(backend, *operands)
    for _ in range(3):
        jax.tree.map(np.testing.assert_array_equal, gradients(*operands, backend), first)


@on(CARD, TRITON_CARD)
def test_many_ungated_tiles_among_empty_experts(backend):
    (ids, weights), experts = random_routes(3000, 8, 2), random_experts(16, 1024, 1280, gated=False)
    check(backend, normal(0, (3000, 1024)), 2 * ids, weights, experts, activation="silu")


@slowly_interpreted
def test_empty_experts_and_dropped_pairs_get_exactly_zero_even_if_nan(backend):
    """The interpreter's fresh memory, padding included, is full of NaN too."""
    ids = np.tile(np.int32([[0, -1], [9, 2], [-1, -1]]), (8, 1))
    weights = np.where((ids == 0) | (ids == 2), 0.5, np.nan).astype(np.float32)
    experts = jax.tree.map(lambda a: a.at[1::2].set(jnp.nan), random_experts(4, bias=True))
    x = normal(0, (24, 64)).at[2::3].set(jnp.nan)
    results = _, _, d_weights, d_experts = gradients(x, ids, weights, experts, backend)
    assert all(jnp.isfinite(array).all() for array in jax.tree.leaves(results))
    np.testing.assert_array_equal(d_weights == 0, np.isnan(weights))
    for gradient in jax.tree.leaves(d_experts):
        assert gradient.reshape(4, -1).any(1).tolist() == [True, False, True, False]


@on_kernels
@pytest.mark.parametrize("name", ["mxfp4", "fp8_block"])
@pytest.mark.slow
@pytest.mark.ci_sample("fp8_block-*", "*-triton_interpreted")
def test_quantised_experts_have_the_references_gradients(backend, name):
    experts, routes = moe_jax.quantize(random_experts(2, bias=True), name), random_routes(9, 2, 2)
    _, *actual, d_experts = gradients(normal(0, (9, 64)), *routes, experts, backend)
    _, *expected, d_values = gradients(widened(normal(0, (9, 64))), *routes, experts, "reference")
    assert_all_close([*actual, d_experts.b_up], [*expected, d_values.b_up], 1e-2)
    assert name == "mxfp4" or not d_experts.w_up.scales.any()


@slowly_interpreted
def test_grouped_matmul(backend):
    sizes, lhs, rhs = jnp.array([8, 0, 135, 0]), normal(0, (150, 192)), normal(1, (4, 192, 64))
    lhs, d_out = lhs.at[143:].set(jnp.nan), normal(2, (150, 64))

    def pull_back(multiply, *operands):
        return jax.vjp(lambda *a: multiply(*a, sizes), *operands[:2])[1](operands[2])

    actual = pull_back(functools.partial(moe_jax.grouped_matmul, backend=backend), lhs, rhs, d_out)
    expected = pull_back(jax.lax.ragged_dot, *widened((jnp.nan_to_num(lhs), rhs, d_out)))
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
