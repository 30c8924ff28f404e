"""Quantised weights in `apply_experts` and `grouped_matmul`."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import moe_jax
from moe_jax import WeightFormat, dequantize, quantize
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.formats import every_format, every_format_mostly_slow, with_input_scale
from tests.support.marks import slow_except
from tests.support.targets import TRITON, assume_h100, on, with_reference

ROUNDS_ACTIVATIONS = "fp8", "fp8_block", "mxfp4_fp8"


def e4m3(x):
    return np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)


def rounded_rows(name, x):
    """The activations that each format multiplies, written out in NumPy."""
    if name not in ROUNDS_ACTIVATIONS:
        return x
    width = {"fp8": x.shape[1], "fp8_block": 128, "mxfp4_fp8": 32}[name]
    blocks = []
    for block in np.split(x, range(width, x.shape[1], width), axis=1):
        largest = np.abs(block).max(1, keepdims=True).astype(np.float64)
        scale = 2 ** (np.floor(np.log2(largest)) - 8) if name == "mxfp4_fp8" else largest / 448
        blocks.append(e4m3(np.float32(block / scale)) * np.float32(scale))
    return np.concatenate(blocks, axis=1)


@on("reference", "xla", *TRITON)
@every_format
def test_grouped_matmul_multiplies_the_documented_values(backend, weight_format):
    lhs, sizes = np.asarray(normal(0, (20, 200)), np.float32), jnp.array([7, 0, 11])
    rhs = quantize(normal(1, (3, 200, 136)), weight_format)
    expected = jax.lax.ragged_dot(rounded_rows(weight_format.name, lhs), dequantize(rhs), sizes)
    assert_close(moe_jax.grouped_matmul(lhs, rhs, sizes, backend=backend), expected)


@on("reference", "xla", *TRITON)
def test_a_static_input_scale_replaces_the_per_token_one(backend):
    lhs, sizes = np.asarray(normal(0, (4, 64), jnp.float32)), jnp.array([2, 2])
    scales = np.array([2**-9, 0.3], np.float32)  # The first saturates.
    rhs = with_input_scale(quantize(normal(1, (2, 64, 8)), "fp8"), scales)
    per_row = scales.repeat(2)[:, None]
    expected = jax.lax.ragged_dot(e4m3(lhs / per_row) * per_row, dequantize(rhs), sizes)
    assert_close(moe_jax.grouped_matmul(lhs, rhs, sizes, backend=backend), expected)


@on("xla", *TRITON)
@every_format_mostly_slow
@pytest.mark.ci_sample("*-xla", "fp8_block-*", "mxfp4-*")
def test_matches_the_reference_on_the_same_operands(backend, weight_format):
    experts = quantize(random_experts(4, 192, 160, bias=True), weight_format)
    x, routes = normal(0, (30, 192)).at[3].set(0).at[4, 7].set(3e4), random_routes(30, 4, 2)
    for weight_input in (False, True):
        arguments = *routes, experts, "swiglu", weight_input
        y = moe_jax.apply_experts(x, *arguments, backend)
        expected = moe_jax.apply_experts(x.astype(jnp.float32), *arguments, "reference")
        assert y.dtype == jnp.bfloat16
        assert_close(y, expected, 1e-2 if weight_format.name in ROUNDS_ACTIVATIONS else 5e-3)


@with_reference
@pytest.mark.parametrize("name", slow_except(ROUNDS_ACTIVATIONS, "fp8"))
def test_a_row_of_zeros_gives_zeros_and_nan_stays_in_its_row(backend, name):
    x = normal(0, (4, 64)).at[1].set(0).at[2, 3].set(jnp.nan)
    experts = quantize(random_experts(2), name)
    y = moe_jax.apply_experts(x, *random_routes(4, 2, 2), experts, backend=backend)
    assert not y[1].any()
    assert jnp.isnan(y).any(1).tolist() == [False, False, True, False]


def written_out_layer(name, ids, experts, x, weights):
    """SwiGLU experts with `name`'s rounding of activations, which gradients pass straight by."""
    rounded = jax.custom_jvp(lambda rows: jnp.asarray(rounded_rows(name, np.asarray(rows))))
    rounded.defjvps(lambda tangent, *_: tangent)

    def linear(rows, w, b, rounded=rounded):
        return jnp.einsum("pi,pio->po", rounded(rows), w[ids.ravel()]) + b[ids.ravel()]

    rows = jnp.repeat(x, ids.shape[1], axis=0)
    gate, up = (
        linear(rows, experts.w_gate, experts.b_gate),
        linear(rows, experts.w_up, experts.b_up),
    )
    hidden = jax.nn.silu(gate) * up
    exact = linear(hidden, experts.w_down, experts.b_down, rounded=lambda rows: rows)
    error = linear(hidden, experts.w_down, experts.b_down) - exact
    # A routing weight's gradient does not see the rounding of the activation.
    outputs = weights.reshape(-1, 1) * exact + jax.lax.stop_gradient(weights.reshape(-1, 1) * error)
    return outputs.reshape(*ids.shape, -1).sum(1)


@on("reference", "xla", *TRITON)
@pytest.mark.parametrize("name", slow_except(["int4", *ROUNDS_ACTIVATIONS], "int4", "fp8_block"))
def test_x_and_the_routing_weights_get_gradients(backend, name):
    (ids, weights), small = random_routes(9, 4, 2), quantize(random_experts(4, bias=True), name)
    x, dy = (normal(seed, (9, 64), jnp.float32) for seed in (0, 9))

    def both_passes(layer):
        y, pull_back = jax.vjp(layer, x, weights)
        return y, pull_back(dy)

    y, gradients = both_passes(
        lambda x, w: moe_jax.apply_experts(x, ids, w, small, backend=backend)
    )
    expected_y, expected = both_passes(
        functools.partial(written_out_layer, name, ids, dequantize(small))
    )
    # A card's fp8 tensor cores add with less precision, which can flip an activation's code.
    may_flip = name in ROUNDS_ACTIVATIONS and backend == "triton" and y.device.platform == "gpu"
    assert_close(y, expected_y, 1e-2 if may_flip else 1e-4)
    for pair in zip(gradients, expected, strict=True):
        assert_close(*pair, 1e-3 if may_flip else 1e-4)


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4"])
def test_xla_expands_one_expert_at_a_time(name):
    def scratch(count):
        experts = jax.eval_shape(lambda: quantize(random_experts(count, 256, 256), name))
        layer = jax.jit(lambda *operands: moe_jax.apply_experts(*operands, backend="xla"))
        lowered = layer.lower(normal(0, (2, 256)), *random_routes(2, count, 2), experts)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(64) < 1.5 * scratch(4)


def test_the_kernels_refuse_mixed_formats_by_name():
    plain = random_experts(2)
    mixed = dataclasses.replace(quantize(plain, "nvfp4"), w_down=plain.w_down)
    with assume_h100(), pytest.raises(ValueError, match=r"w_up has .*nvfp4.* w_down has none"):
        moe_jax.apply_experts(normal(0, (2, 64)), *random_routes(2, 2, 1), mixed, backend="hopper")


def spoiled(**changes):
    return dequantize(dataclasses.replace(quantize(jnp.ones((2, 64, 8)), "mxfp4"), **changes))


def with_infinity():
    experts = random_experts(4)
    return dataclasses.replace(experts, w_down=experts.w_down.at[2, 1, 1].set(jnp.inf))


MISTAKES = {
    "expert 2 of w_down holds NaN or infinity": lambda: quantize(with_infinity(), "int8"),
    "but weights holds NaN": lambda: quantize(jnp.full((2, 2), jnp.nan), "fp8"),
    "one of fp8, fp8_block": lambda: quantize(jnp.ones((2, 2)), "fp4"),
    "32 or 64 or 128 or None, but got 48": lambda: WeightFormat("int4", 48),
    "For mxfp4, group_size must be 32": lambda: quantize(jnp.ones((2, 2)), "mxfp4", group_size=128),
    "nvfp4 has no zero points": lambda: WeightFormat("nvfp4", zero_point=True),
    "inside it": lambda: quantize(jnp.ones((2, 2)), WeightFormat("int4"), group_size=32),
    "[..., K, N] with K, N ≥ 1, but got (4,)": lambda: quantize(jnp.ones(4), "int8"),
    "already quantised, as int8": lambda: quantize(quantize(jnp.ones((2, 2)), "int8"), "fp8"),
    "must be a QuantizedArray, Experts or a MoE": lambda: dequantize(jnp.ones((2, 2))),
    "scales must be uint8[2, 2, 8], but got float32[2, 2, 8]": lambda: spoiled(
        scales=jnp.ones((2, 2, 8))
    ),
    "global_scale must be None": lambda: spoiled(global_scale=jnp.ones(2)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        MISTAKES[message]()
