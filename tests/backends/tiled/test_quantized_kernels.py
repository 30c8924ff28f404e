"""The kernels on quantised weights, against the reference on the same codes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import WeightFormat, dequantize, quantize
from moe_jax._quant.array import pack_matrix, rounds_activations
from moe_jax._quant.schemes import SCHEMES, Parts
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.formats import every_format, name_of, with_input_scale
from tests.support.marks import slow_except
from tests.support.races import interpreted_without_a_race
from tests.support.targets import (
    CARD,
    INTERPRETED_SLOW,
    TRITON,
    TRITON_CARD,
    kernels_of,
    on,
    on_kernels,
)


def check(backend, experts, tokens, dtype=jnp.bfloat16, activation="swiglu", weight_input=False):
    x = normal(0, (tokens, experts.hidden_size), dtype).at[0].set(0)
    arguments = *random_routes(tokens, experts.num_experts, 2), experts, activation, weight_input
    y = moe_jax.apply_experts(x, *arguments, backend)
    expected = moe_jax.apply_experts(x.astype(jnp.float32), *arguments, "reference")
    assert y.dtype == dtype
    tolerance = 2e-3 if dtype == jnp.float16 else 5e-3
    assert_close(y, expected, 1e-2 if rounds_activations(experts.w_up) else tolerance)


@pytest.mark.slow
@on_kernels
@every_format
@pytest.mark.ci_sample("*-triton_interpreted", "fp8_block-*", "int8-*", "nvfp4-*")
def test_few_tokens_on_sizes_that_no_block_divides(backend, weight_format):
    check(backend, quantize(random_experts(3, 192, 320, bias=True), weight_format), 9)


@on(CARD, INTERPRETED_SLOW, *TRITON)
@every_format
@pytest.mark.ci_sample("fp8-*", "mxfp4_fp8-interpreted", "int4+zero-interpreted")
def test_many_tokens_in_float16_with_the_weight_on_the_input(backend, weight_format):
    experts = quantize(random_experts(2, 320, 192, bias=True), weight_format)
    check(backend, experts, 170, jnp.float16, moe_jax.ClampedSwiGLU(), weight_input=True)


@on(CARD, *TRITON)
@pytest.mark.parametrize("name", ["fp8", "fp8_block", "int4"])
@pytest.mark.parametrize("tokens", [9, 170])
def test_matrices_smaller_than_a_tile_or_a_step(backend, name, tokens):
    check(backend, quantize(random_experts(2, bias=True), name), tokens)


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize("name", ["fp8", "fp8_block", "mxfp4", "mxfp4_fp8"])
@pytest.mark.parametrize("tokens", [150, 3000])
def test_real_ragged_sizes_with_no_gate(backend, name, tokens):
    experts = quantize(random_experts(8, 2880, 1472, gated=False), name)
    check(backend, experts, tokens, activation="relu2")


@on_kernels
@pytest.mark.parametrize("static", [("w_down",), ("w_gate", "w_up", "w_down")], ids="+".join)
@pytest.mark.slow
def test_static_input_scales(backend, static):
    experts = quantize(random_experts(2, 192, 64, bias=True), "fp8")
    for i, name in enumerate(static):  # The first expert's saturate.
        scales = jnp.array([2**-9, 0.3]) * (1 + i / 3)
        matrix = with_input_scale(getattr(experts, name), scales)
        experts = dataclasses.replace(experts, **{name: matrix})
    check(backend, experts, 9)


@on_kernels
@pytest.mark.parametrize("name", slow_except(["fp8_block", "int8", "mxfp4_fp8"], "mxfp4_fp8"))
def test_grouped_matmul(backend, name):
    lhs, sizes = normal(0, (24, 192)), jnp.array([7, 0, 13])
    rhs = quantize(normal(1, (3, 192, 320)), name)
    expected = moe_jax.grouped_matmul(lhs, rhs, sizes, None, jnp.float32, backend="reference")
    assert_close(moe_jax.grouped_matmul(lhs, rhs, sizes, backend=backend), expected)


def every_code_and_scale(weight_format):
    rng, shape = np.random.default_rng(0), (128, 256)
    groups = 128 // (weight_format.group_size or 128), 256
    codes = rng.integers(0, 256 if weight_format.name == "int8" else 16, shape, np.uint8)
    parts = Parts(codes, np.exp(rng.normal(0, 3, groups), dtype=np.float32))
    if weight_format.zero_point:
        parts = parts._replace(zero_points=rng.integers(0, 16, groups, np.uint8))
    if weight_format.name == "mxfp4":
        parts = parts._replace(scales=127 + rng.integers(-90, 34, groups).astype(np.uint8))
    if weight_format.name == "nvfp4":
        scales = rng.integers(0, 127, groups, np.uint8).view(jnp.float8_e4m3fn)
        parts = parts._replace(scales=scales, global_scale=np.float32(0.25))
    return jax.tree.map(lambda array: jnp.asarray(array)[None], pack_matrix(parts, weight_format))


@on_kernels
@pytest.mark.parametrize(
    "weight_format",
    [
        WeightFormat("mxfp4"),
        *slow_except([WeightFormat("int8"), WeightFormat("nvfp4"), WeightFormat("int4", 64)]),
        WeightFormat("int4", None, zero_point=True),
    ],
    ids=name_of,
)
def test_each_weight_is_decoded_with_one_rounding_at_most(backend, weight_format):
    rhs, identity = every_code_and_scale(weight_format), jnp.eye(128, dtype=jnp.bfloat16)
    decoded = moe_jax.grouped_matmul(identity, rhs, jnp.array([128]), backend=backend)
    rounding = 1.02 * 2**-8 if weight_format.name.startswith("int") else 0
    np.testing.assert_allclose(decoded.astype(jnp.float32), dequantize(rhs)[0], rtol=rounding)


@on_kernels
@pytest.mark.parametrize(
    ("name", "rule"), [("fp8", "row"), ("fp8_block", "block"), ("mxfp4_fp8", "mx")]
)
def test_activations_get_the_codes_that_xla_gives_them(backend, name, rule):
    sizes = jnp.exp(3 * normal(1, (9, 2112)))
    x = (normal(0, sizes.shape) * sizes).at[1].set(0).at[2, 5].set(3e20).at[3].set(1.75)
    values, scales = kernels_of(backend).quantize_rows(x, rule)
    rounded = np.asarray(values).astype(np.float32)
    if scales is not None:
        assert not rounded[:, 2112:].any()
        rounded = rounded * np.repeat(scales, rounded.shape[1] // scales.shape[1], axis=1)
    expected = SCHEMES[name].round_rows(x.astype(jnp.float32))
    np.testing.assert_allclose(rounded[:, :2112], expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4_fp8"])
@pytest.mark.slow
def test_there_is_no_race(name):
    with interpreted_without_a_race():
        check("hopper", quantize(random_experts(2, 192, 64), name), 3)
