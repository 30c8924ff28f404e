import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_jax
from moe_jax._experts.activations import ACTIVATIONS, resolve_activation
from tests.support.data import (
    assert_close,
    assert_matches_reference,
    normal,
    random_experts,
    random_routes,
)
from tests.support.marks import slow_except
from tests.support.targets import CARD, TRITON, TRITON_CARD, on, slowly_interpreted, with_reference


def check_shape(backend, tokens, count, top_k, hidden, inner, dtype=jnp.bfloat16, **options):
    experts = random_experts(count, hidden, inner, dtype=dtype, bias=True)
    x, routes = normal(0, (tokens, hidden), dtype), random_routes(tokens, count, top_k)
    assert_matches_reference(backend, x, *routes, experts, **options)


@pytest.mark.parametrize(
    "activation",
    slow_except([*ACTIVATIONS, moe_jax.ClampedSwiGLU(limit=1.0)], "swiglu", "relu2"),
    ids=str,
)
@pytest.mark.ci_sample("xla-*", "triton_*", "interpreted-Clamped*", "interpreted-gelu")
def test_activations(backend, activation):
    experts = random_experts(4, gated=resolve_activation(activation).is_gated, bias=True)
    routes = random_routes(6, 4, 2)
    assert_matches_reference(backend, normal(0, (6, 64)), *routes, experts, activation=activation)


@pytest.mark.parametrize(
    "tokens", slow_except([9, 50, 170], 9, 50), ids=["decode", "medium", "large"]
)
@pytest.mark.parametrize(
    ("dtype", "weight_input"),
    [(jnp.bfloat16, False), pytest.param(jnp.float16, True, marks=pytest.mark.slow)],
)
def test_every_form_on_sizes_that_no_tile_divides(backend, tokens, dtype, weight_input):
    check_shape(backend, tokens, 2, 2, 192, 320, dtype, weight_input=weight_input)


@pytest.mark.parametrize(
    ("tokens", "count", "top_k"),
    [(1, 8, 2), (5, 11, 11), (7, 1, 1), (3, 384, 4), (2, 1024, 3)],
    ids=["one token", "k=E", "one expert", "384 experts", "1024 experts"],
)
@pytest.mark.slow
@pytest.mark.ci_sample("xla-*", "triton_*", "*-one token", "*-1024 experts")
def test_extreme_counts(backend, tokens, count, top_k):
    check_shape(backend, tokens, count, top_k, 64, 64)


@on("xla", CARD, TRITON_CARD)
@pytest.mark.parametrize("tokens", [3, 400])
@pytest.mark.parametrize(("hidden", "inner"), [(2880, 2880), (2048, 1408)])
@pytest.mark.slow
def test_real_ragged_sizes(backend, tokens, hidden, inner):
    check_shape(backend, tokens, 3, 2, hidden, inner)


@on("xla", CARD, TRITON_CARD)
@pytest.mark.parametrize("tokens", slow_except([7, 100, 2000, 20_001], 7, 2000))
def test_many_tokens_on_many_experts(backend, tokens):
    check_shape(backend, tokens, 32, 4, 256, 128)


@on("xla", *TRITON)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.ci_sample("float32-*")
def test_sizes_that_hopper_does_not_take(backend, dtype):
    check_shape(backend, 1300, 2, 2, 100, 37, dtype)


@on("xla")
@pytest.mark.parametrize(
    ("x_dtype", "w_dtype"), [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)]
)
def test_mixed_dtypes_compute_in_the_wider_one(backend, x_dtype, w_dtype):
    x, experts = normal(0, (6, 64), x_dtype), random_experts(4, dtype=w_dtype)
    assert_matches_reference(backend, x, *random_routes(6, 4, 2), experts)


@with_reference
def test_no_tokens(backend):
    x, routes = normal(0, (0, 64)), random_routes(0, 4, 2)
    y = moe_jax.apply_experts(x, *routes, random_experts(4), backend=backend)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)


def test_one_token_with_repeated_and_absent_experts(backend):
    x, experts = normal(0, (1, 128)), random_experts(4, 128, 192, bias=True)
    weights = np.array([[0.5, np.nan, 0.25, np.inf, 2.0]])
    assert_matches_reference(backend, x, np.array([[2, -1, 2, 4, 0]]), weights, experts)
    y = moe_jax.apply_experts(x, np.full((1, 5), 4), weights, experts, backend=backend)
    np.testing.assert_array_equal(y, 0)


@on("xla", CARD, TRITON_CARD)
def test_vmap_over_single_tokens_with_long_inputs(backend):
    def layer(x, ids, weights):
        return moe_jax.apply_experts(x, ids, weights, experts, backend=backend)

    experts, operands = (
        random_experts(4, 4096, 64),
        (normal(0, (70, 4096)), *random_routes(70, 4, 2)),
    )
    assert_close(jax.vmap(layer)(*operands), assert_matches_reference(backend, *operands, experts))


@slowly_interpreted
def test_every_token_to_one_expert(backend):
    ids = np.full((70, 1), 5)
    assert_matches_reference(backend, normal(0, (70, 64)), ids, None, random_experts(16))


@with_reference
@pytest.mark.parametrize("weight_input", slow_except([False, True], True))
def test_no_expert_adds_exactly_zero(backend, weight_input):
    def run(ids, weights):
        x, experts = normal(0, (3, 64)), random_experts(4, bias=True)
        return moe_jax.apply_experts(x, ids, weights, experts, "swiglu", weight_input, backend)

    weights = np.array([[0.5, np.nan], [3.0, np.inf], [1.0, 1.0]])
    y = run(np.array([[0, -1], [-1, -1], [4, 2**32]]), weights)
    np.testing.assert_array_equal(y[1:], 0)
    np.testing.assert_array_equal(y, run(np.array([[0, 9], [9, 9], [9, 9]]), np.full((3, 2), 0.5)))
    assert y[0].any()
    assert not run(np.full((3, 2), -1), weights).any()


@with_reference
@pytest.mark.parametrize("tokens", slow_except([6, 170], 6))
def test_nan_in_one_token_or_an_unused_expert_reaches_no_other_token(backend, tokens):
    x, routes = normal(0, (tokens, 64)), random_routes(tokens, 2, 2)
    experts = random_experts(3, bias=True)
    clean = moe_jax.apply_experts(x, *routes, experts, backend=backend)
    spoiled_experts = jax.tree.map(lambda array: array.at[2].set(jnp.nan), experts)
    y = moe_jax.apply_experts(x.at[0].set(jnp.nan), *routes, spoiled_experts, backend=backend)
    np.testing.assert_array_equal(y[1:].astype(jnp.float32), clean[1:].astype(jnp.float32))
    assert jnp.isnan(y[0]).all()
    assert jnp.isfinite(clean).all()


@on(CARD, TRITON_CARD)  # The interpreter fills all fresh memory with NaN in every test.
@pytest.mark.parametrize("tokens", [6, 50, 400])
def test_memory_full_of_nan_beforehand(backend, tokens):
    operands = normal(0, (tokens, 64)), *random_routes(tokens, 4, 2), random_experts(4, bias=True)
    clean = assert_matches_reference(backend, *operands)
    # All bits set are a NaN in every float type. The allocator hands these blocks out again.
    litter = [jax.device_put(np.full(2**n, -1, np.int32)) for n in range(6, 22) for _ in range(8)]
    for array in jax.block_until_ready(litter):
        array.delete()
    np.testing.assert_array_equal(moe_jax.apply_experts(*operands, backend=backend), clean)


@slowly_interpreted
def test_only_some_biases_and_in_another_dtype(backend):
    experts = dataclasses.replace(random_experts(4), b_up=normal(1, (4, 64), jnp.float32))
    assert_matches_reference(backend, normal(0, (6, 64)), *random_routes(6, 4, 2), experts)


def test_leading_axes(backend):
    ids, weights = (array.reshape(2, 3, 2) for array in random_routes(6, 4, 2))
    experts = random_experts(4, bias=True)
    assert_matches_reference(backend, normal(0, (2, 3, 64)), ids, weights, experts)


@slowly_interpreted
@settings(max_examples=8)
@given(ids=st.lists(st.integers(-1, 5), min_size=60, max_size=60), seed=st.integers(0, 99))
def test_any_routing(backend, ids, seed):
    _, weights = random_routes(20, 5, 3, seed)
    x, experts = normal(seed, (20, 64)), random_experts(5, bias=True)
    assert_matches_reference(backend, x, np.reshape(ids, (20, 3)), weights, experts)


@on("xla", CARD, TRITON_CARD)
@settings(max_examples=6)
@given(st.integers(1, 700), st.integers(1, 20), st.integers(1, 5), st.integers(1, 5))
@pytest.mark.slow
def test_any_shape(backend, tokens, count, hidden_chunks, inner_chunks):
    check_shape(backend, tokens, count, min(count, 3), 64 * hidden_chunks, 64 * inner_chunks)


@on("xla", CARD, TRITON_CARD)
@pytest.mark.parametrize("tokens", slow_except([8, 300, 3000], 8))
def test_repeats_are_bit_equal_and_one_program_takes_every_routing(backend, tokens):
    x, experts = normal(0, (tokens, 512)), random_experts(16, 512, 256)
    layer = jax.jit(lambda *operands: moe_jax.apply_experts(*operands, backend=backend))
    compiled = layer.lower(x, *random_routes(tokens, 16, 4), experts).compile()
    for used_experts in (16, 4):
        routes = random_routes(tokens, used_experts, 4)
        first = assert_matches_reference(backend, x, *routes, experts)
        for _ in range(5):
            np.testing.assert_array_equal(compiled(x, *routes, experts), first)


@on(pytest.param("xla", marks=[pytest.mark.slow, pytest.mark.exhaustive]), CARD, TRITON_CARD)
def test_offsets_past_two_to_the_31(backend):
    tokens, hidden = 38_000, 7168
    x = jax.random.normal(jax.random.key(0, impl="rbg"), (tokens, hidden), jnp.bfloat16)
    (ids, weights), experts = random_routes(tokens, 8, 8), random_experts(8, hidden, 64)
    y = moe_jax.apply_experts(x, ids, weights, experts, backend=backend)
    last = x[-64:].astype(jnp.float32), ids[-64:], weights[-64:]
    assert_close(y[-64:], moe_jax.apply_experts(*last, experts, backend="reference"))


@on("interpreted", CARD)
@pytest.mark.parametrize(
    "sizes", slow_except([(1, 96), (9, 96), (60, 200), (300, 96)], (9, 96)), ids=str
)
def test_an_inner_width_that_is_no_multiple_of_64(backend, sizes):
    tokens, inner = sizes
    check_shape(backend, tokens, 2, 2, 128, inner)
