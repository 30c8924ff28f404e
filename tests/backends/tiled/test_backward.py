"""What the backward kernels do beyond 16-bit gradients of plain matrices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.tiled.matmul import as_operand
from tests.ops.test_adapters import with_adapters
from tests.ops.test_gradients import assert_all_close, check, gradients, widened
from tests.support.compiler import spec
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.formats import FORMATS, OPTIONS, name_of, with_input_scale
from tests.support.targets import (
    CARD,
    INTERPRETED_SLOW,
    TRITON_CARD,
    TRITON_SLOW,
    assume_h100,
    kernels_of,
    on,
)

EVERY_FORMAT = {name_of(each): each for each in FORMATS} | OPTIONS
on_cards = on(CARD, TRITON_CARD)


def check_frozen(backend, experts, tokens, dtype=jnp.bfloat16):
    x, routes = normal(0, (tokens, experts.hidden_size), dtype), random_routes(tokens, 3, 2)
    *actual, d_experts = gradients(x, *routes, experts, backend)
    *expected, d_reference = gradients(widened(x), *routes, widened(experts), "reference")
    assert_all_close([*actual, d_experts.b_up], [*expected, d_reference.b_up], 1e-2)


@on_cards
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format_is_decoded_on_sizes_that_no_tile_divides(backend, name):
    experts = moe_jax.quantize(random_experts(3, 576, 320, bias=True), EVERY_FORMAT[name])
    check_frozen(backend, experts, 700)


@on_cards
@pytest.mark.parametrize("name", ["int4", "nvfp4", "fp8_block", "mxfp4_fp8"])
def test_in_float16_on_matrices_smaller_than_a_tile(backend, name):
    experts = random_experts(3, dtype=jnp.float16, bias=True)
    check_frozen(backend, moe_jax.quantize(experts, name), 200, jnp.float16)


@on_cards
def test_static_input_scales(backend):
    experts = moe_jax.quantize(random_experts(3, 256, 128, bias=True), "fp8")
    scales = jnp.full(3, 0.03)
    static = {
        n: with_input_scale(getattr(experts, n), scales) for n in ("w_gate", "w_up", "w_down")
    }
    check_frozen(backend, moe_jax.Experts(**vars(experts) | static), 200)


@on(INTERPRETED_SLOW, CARD, TRITON_CARD)
def test_grouped_matmul_decodes_its_matrices_for_the_gradient(backend):
    rhs, sizes = moe_jax.quantize(normal(1, (2, 192, 128)), "nvfp4"), jnp.array([3, 6])
    lhs, d_out = normal(0, (9, 192)), normal(2, (9, 128))
    multiply = functools.partial(moe_jax.grouped_matmul, rhs=rhs, group_sizes=sizes)
    (actual,) = jax.vjp(functools.partial(multiply, backend=backend), lhs)[1](d_out)
    assert_close(actual, jax.lax.ragged_dot(widened(d_out), moe_jax.dequantize(rhs).mT, sizes))


@on(INTERPRETED_SLOW, CARD, TRITON_CARD)
def test_float32_parameters_get_their_sums_unrounded(backend):
    hidden, inner, tokens = (64, 64, 9) if jax.default_backend() == "cpu" else (576, 320, 700)
    settings = {"dtype": jnp.bfloat16, "backend": backend, "rngs": nnx.Rngs(0)}
    layer, x = moe_jax.MoE(hidden, inner, 3, 2, **settings), normal(0, (tokens, hidden))
    routes = random_routes(tokens, 3, 2)
    gradient = jax.jit(jax.grad(lambda layer: jnp.vdot(layer(x, routes=routes), x)))
    wide = gradient(layer).experts
    narrow = gradient(jax.tree.map(lambda w: w.astype(jnp.bfloat16), layer)).experts
    for sums, rounded in zip(jax.tree.leaves(wide), jax.tree.leaves(narrow), strict=True):
        np.testing.assert_array_equal(np.asarray(sums).astype(rounded.dtype), rounded)
        assert (np.asarray(sums) != np.asarray(rounded)).mean() > 0.9


@on_cards
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("rule", ["block", "block_up"])
def test_weights_are_rounded_to_the_bits_that_quantize_gives(backend, dtype, rule):
    w = normal(0, (8, 1024, 768), dtype, 0.02).at[1, :128, :128].set(0).at[2, 0, 0].set(6e4)
    weight_format = moe_jax.WeightFormat("fp8_block", power_of_two=rule == "block_up")
    both_ways = kernels_of(backend).round_weights(w, rule, True)
    for actual, each in zip(both_ways, (w, w.mT), strict=True):
        expected = as_operand(moe_jax.quantize(each, weight_format))
        np.testing.assert_array_equal(actual.scales, expected.scales)
        np.testing.assert_array_equal(actual.codes.view(jnp.uint8), expected.codes.view(jnp.uint8))


@pytest.mark.parametrize("name", [*EVERY_FORMAT, "int8_groups_of_64"])
def test_every_format_has_tactics_for_training(name):
    weight_format = EVERY_FORMAT.get(name, moe_jax.WeightFormat("int8", 64))
    experts = moe_jax.Experts(*[spec(8, 4096, 2048)] * 2, spec(8, 2048, 4096))
    with assume_h100():
        job = BACKENDS["hopper"].job(experts, 2, jnp.bfloat16, True, weight_format)
    assert all(each.tactics for each in job.matmuls.values())
    assert job.allows(job.heuristic(16384))


@on(INTERPRETED_SLOW, CARD)
def test_a_bias_takes_nothing_from_rows_that_no_adapter_wrote(backend):
    experts = with_adapters(random_experts(2, gated=False, bias=True), only="down")
    check(backend, normal(0, (5, 64)), random_routes(5, 2, 2)[0], None, experts, activation="gelu")


def check_adapted_forward(backend, experts, dtype):
    x, routes = normal(0, (9, experts.hidden_size), dtype), random_routes(9, 2, 2)
    adapted = with_adapters(experts, dtype=dtype, only="down")
    assert_close(
        jax.jit(lambda x: moe_jax.apply_experts(x, *routes, adapted, backend=backend))(x),
        moe_jax.apply_experts(widened(x), *routes, adapted, backend="reference"),
        1e-2,
    )


@on(INTERPRETED_SLOW, CARD)
def test_an_adapter_on_an_inner_width_that_is_no_multiple_of_64(backend):
    check_adapted_forward(backend, random_experts(2, 128, 72), jnp.bfloat16)


@on(TRITON_SLOW, CARD)
def test_an_adapter_leaves_a_static_scale_its_range_in_float16(backend):
    experts = moe_jax.quantize(random_experts(2, 128, 128), "fp8")
    static = with_input_scale(experts.w_down, jnp.full(2, 0.03))
    check_adapted_forward(backend, dataclasses.replace(experts, w_down=static), jnp.float16)
