"""fp8 by channel, blocks whose scales are powers of two, and int8 in groups, in the kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import WeightFormat, dequantize, quantize
from moe_jax._quant.format import scheme_of
from tests.backends.tiled.test_quantized_kernels import check
from tests.backends.triton.test_compile import clean_matmuls, layer, operands
from tests.support.compiler import compile_for_h100, spec
from tests.support.data import assert_close, normal, random_experts
from tests.support.formats import OPTIONS
from tests.support.targets import (
    CARD,
    INTERPRETED_SLOW,
    TRITON,
    TRITON_CARD,
    kernels_of,
    needs_triton,
    on,
)

every_option = pytest.mark.parametrize("weight_format", OPTIONS.values(), ids=OPTIONS)
POWERS = OPTIONS["fp8_block_power_of_two"]


def uneven(experts):
    """Neighbouring outputs differ in size, so that a scale from the wrong one shows."""

    def scaled(w):
        return w * jnp.exp2(jnp.arange(w.shape[2]) % 5 - 3).astype(w.dtype)

    names = "w_gate", "w_up", "w_down"
    return dataclasses.replace(experts, **{name: scaled(getattr(experts, name)) for name in names})


def test_per_channel_keeps_small_outputs_that_one_scale_would_lose():
    w = normal(0, (1, 64, 2), jnp.float32) * jnp.array([1.0, 1e-7])
    small = quantize(w, "fp8", per_channel=True)
    assert (small.format, small.scales.shape) == (OPTIONS["fp8_per_channel"], (1, 1, 2))
    assert_close(dequantize(small)[..., 1], w[..., 1], 0.04)
    assert not dequantize(quantize(w, "fp8"))[..., 1].any()


@pytest.mark.parametrize(("name", "option"), [("int8", "per_channel"), ("fp8", "power_of_two")])
def test_an_option_of_another_format(name, option):
    with pytest.raises(ValueError, match=f"{name} has no .* but got {option}=True"):
        WeightFormat(name, **{option: True})


@on("xla", INTERPRETED_SLOW, CARD, *TRITON)
def test_powers_of_two_round_the_activations_too(backend):
    """3.3 becomes 3.25, and silu(3.25) · 3.25 = 10.17 becomes 10."""
    experts = quantize(moe_jax.Experts(*[jnp.eye(128)[None]] * 3), POWERS)
    x, ids = jnp.full((2, 128), 3.3, jnp.bfloat16), jnp.zeros((2, 1), jnp.int32)
    np.testing.assert_array_equal(moe_jax.apply_experts(x, ids, None, experts, backend=backend), 10)


@on(INTERPRETED_SLOW, CARD, *TRITON)
def test_a_scale_is_the_least_power_of_two_that_fits(backend):
    largest = jnp.array([448, 450, 3.5, 3.515625, 0, 1e30, jnp.nan], jnp.bfloat16)
    x = largest[:, None] * jnp.ones(128, jnp.bfloat16)
    expected = np.exp2(np.float32([0, 1, -7, -6, -126, 91, np.nan]))[:, None]
    np.testing.assert_array_equal(kernels_of(backend).quantize_rows(x, "block_up").scales, expected)
    rounding = scheme_of(POWERS).round_rows
    np.testing.assert_array_equal(rounding.encode(x[:-1].astype(jnp.float32))[1], expected[:-1])


@on(CARD, *TRITON)
@every_option
def test_on_sizes_that_no_block_divides(backend, weight_format):
    """With few tokens, one near tie in a large activation's fp8 code would decide the result."""
    check(backend, quantize(uneven(random_experts(2, 192, 320, bias=True)), weight_format), 45)


@on(INTERPRETED_SLOW, CARD, *TRITON)
@pytest.mark.parametrize("name", ["fp8_per_channel", "int8_groups_zero"])
def test_a_grouped_matmul(backend, name):
    rhs = quantize(uneven(random_experts(2, 192, 192)).w_up, OPTIONS[name])
    lhs, sizes = normal(0, (9, 192)), jnp.array([4, 5])
    expected = moe_jax.grouped_matmul(lhs, rhs, sizes, None, jnp.float32, backend="reference")
    assert_close(moe_jax.grouped_matmul(lhs, rhs, sizes, backend=backend), expected)


@on(CARD, TRITON_CARD)
@every_option
@pytest.mark.parametrize("tokens", [2, 150, 3000])
def test_at_real_sizes(backend, weight_format, tokens):
    check(backend, quantize(uneven(random_experts(8, 2880, 1472)), weight_format), tokens)


@pytest.mark.slow
@pytest.mark.compile
@every_option
def test_the_largest_tiles_compile_cleanly(weight_format):
    matrix, bias = spec(32, 2880, 2880), spec(32, 2880)
    plain = moe_jax.Experts(matrix, matrix, matrix, bias, bias, bias)
    experts = jax.eval_shape(lambda experts: quantize(experts, weight_format), plain)
    routes = spec(8192, 4, dtype=jnp.int32), spec(8192, 4, dtype=jnp.float32)
    report = compile_for_h100(moe_jax.apply_experts, spec(8192, 2880), *routes, experts)
    assert {"moe_up", "moe_down"} <= {kernel.name for kernel in report.kernels}
    assert [(k.name, k.spill_bytes) for k in report.kernels if k.spill_bytes or k.warnings] == []
    assert " fusion(" not in report.hlo


@pytest.mark.slow
@pytest.mark.compile
@needs_triton
@every_option
@pytest.mark.ci_sample("fp8_per_channel")
def test_triton_compiles_them_cleanly(weight_format):

    assert len(clean_matmuls("H100", layer, *operands(512, weight_format=weight_format))) == 2
