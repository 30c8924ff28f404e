"""4-bit weights with `activations="fp8"`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import QuantizedArray, WeightFormat, dequantize, grouped_matmul, quantize
from tests.backends.tiled.test_quantized_kernels import check
from tests.backends.triton.test_compile import clean_matmuls, layer, operands
from tests.ops.test_quantized import e4m3, rounded_rows
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.marks import slow_except
from tests.support.meshes import parallel_over
from tests.support.races import interpreted_without_a_race
from tests.support.targets import (
    CARD,
    CARDS,
    INTERPRETED_SLOW,
    TRITON,
    TRITON_CARD,
    needs_triton,
    on,
    triton_interpreted,
)

NAMES = "int4", "mxfp4", "nvfp4"
FORMATS = {name: WeightFormat(name, activations="fp8") for name in NAMES} | {
    "int4_zero": WeightFormat("int4", 32, zero_point=True, activations="fp8"),
    "int4_per_output": WeightFormat("int4", None, activations="fp8"),
}
every_format = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)
KERNELS = INTERPRETED_SLOW, CARD, *TRITON


def documented_weights(w):
    """In NumPy, from the stored arrays."""
    exact, scales = np.asarray(dequantize(w)), np.asarray(w.scales, np.float64)
    if w.format.group_size is None:
        return exact
    scales = 2 ** (scales - 127) if w.format.name == "mxfp4" else np.abs(scales)
    unit = np.float32(2 ** (np.floor(np.log2(scales.max(1, keepdims=True))) - 3))
    if w.format.name == "mxfp4":
        exact = exact * (scales >= unit * 2.0**-8).repeat(32, 1)[:, : exact.shape[1]]
    if w.global_scale is None:
        return e4m3(exact / unit) * unit
    inner = dequantize(dataclasses.replace(w, global_scale=jnp.ones_like(w.global_scale)))
    return e4m3(np.asarray(inner) / unit) * unit * np.asarray(w.global_scale)[:, None, None]


def multiplies_the_documented_values(backend, weight_format):
    # Outputs and groups differ in size, so that a unit from the wrong one shows.
    sizes = 2.0 ** -(np.arange(200)[:, None] // 16 % 7 + np.arange(136) % 5)
    rhs = quantize(normal(1, (3, 200, 136), jnp.float32) * sizes, weight_format)
    lhs, groups = np.asarray(normal(0, (20, 200)), np.float32), jnp.array([7, 0, 11])
    expected = jax.lax.ragged_dot(rounded_rows("fp8", lhs), documented_weights(rhs), groups)
    assert_close(grouped_matmul(lhs, rhs, groups, backend=backend), expected)


@on("reference", "xla", *TRITON)
@every_format
def test_every_back_end_multiplies_the_documented_values(backend, weight_format):
    multiplies_the_documented_values(backend, weight_format)


@needs_triton
@pytest.mark.slow
def test_so_does_a_card_without_fp8():
    with triton_interpreted("A100"):
        multiplies_the_documented_values("triton", FORMATS["nvfp4"])


def test_mxfp4_is_exact_down_to_2_to_the_minus_11_of_an_outputs_largest_scale_and_then_zero():
    codes, scales = np.uint8([1, 1, 7]).repeat(32), np.uint8([127, 116, 115])
    rhs = QuantizedArray.from_codes(codes[None, :, None], scales[None, :, None], FORMATS["mxfp4"])
    y = grouped_matmul(448 * jnp.eye(96)[::32], rhs, [3]) / 448
    np.testing.assert_array_equal(y[:, 0], [0.5, 2.0**-12, 0])


def random_codes(weight_format, inputs, outputs):
    """An output's scales span more than e4m3 does, and the outputs differ in size."""
    rng, name = np.random.default_rng(0), weight_format.name
    shape = 1, -(-inputs // (weight_format.group_size or inputs)), outputs
    powers, others = rng.integers(-14, 1, shape) - rng.integers(0, 9, outputs), {}
    scales = np.float32(2.0**powers * rng.uniform(-2, 2, shape))
    if name == "mxfp4":
        scales = np.uint8(127 + powers)
    if name == "nvfp4":
        scales = np.maximum(np.abs(scales) * 200, 2**-9).astype(jnp.float8_e4m3fn)
        others = {"global_scale": np.float32([0.25])}
    if weight_format.zero_point:
        others = {"zero_points": rng.integers(0, 16, shape, np.uint8)}
    codes = rng.integers(0, 16, (1, inputs, outputs), np.uint8)
    return QuantizedArray.from_codes(codes, scales, weight_format, **others)


@on("interpreted", CARD, *TRITON)
@pytest.mark.parametrize("name", slow_except(FORMATS, "mxfp4"))
def test_the_kernels_decode_each_weight_as_documented(backend, name):
    rhs, sizes = random_codes(FORMATS[name], 320, 64), 2.0 ** (np.arange(320)[:, None] % 5)
    lhs = jnp.asarray(448 * sizes * np.eye(320), jnp.bfloat16)
    decoded = grouped_matmul(lhs, rhs, [320], None, jnp.float32, backend=backend) / (448 * sizes)
    np.testing.assert_allclose(decoded, documented_weights(rhs)[0], rtol=1e-6)


@on("xla", *KERNELS)
def test_a_scale_that_is_nan_makes_its_output_nan_and_no_other(backend):
    rhs = quantize(normal(1, (1, 64, 64)), FORMATS["mxfp4"])
    rhs = dataclasses.replace(rhs, scales=rhs.scales.at[0, 1, 5].set(255))
    y = grouped_matmul(normal(0, (3, 64)), rhs, [3], backend=backend)
    np.testing.assert_array_equal(jnp.isnan(y), np.tile(np.arange(64) == 5, (3, 1)))


@on("xla", *KERNELS)
@pytest.mark.parametrize("name", slow_except(NAMES, "mxfp4"))
@pytest.mark.ci_sample("*-xla", "mxfp4-*", "int4-interpreted")
def test_a_layer_on_sizes_that_no_block_divides(backend, name):
    check(backend, quantize(random_experts(2, 192, 320, bias=True), FORMATS[name]), 45)


@on(*KERNELS)
def test_one_token_in_float16_on_matrices_shallower_than_a_step(backend):
    experts = quantize(random_experts(2, 64, 64, bias=True), FORMATS["int4_zero"])
    x, routes = normal(0, (1, 64), jnp.float16), random_routes(1, 2, 2)
    expected = moe_jax.apply_experts(x.astype(jnp.float32), *routes, experts, backend="reference")
    assert_close(moe_jax.apply_experts(x, *routes, experts, backend=backend), expected, 1e-2)


@pytest.mark.slow
def test_there_is_no_race():
    with interpreted_without_a_race():
        check("hopper", quantize(random_experts(2, 192, 64), FORMATS["mxfp4"]), 3)


@on(TRITON_CARD)
@every_format
@pytest.mark.parametrize("tokens", [45, 3000])
def test_at_real_sizes(backend, weight_format, tokens):
    check(backend, quantize(random_experts(8, 2880, 1472), weight_format), tokens)


@on(CARD)
@every_format
@pytest.mark.parametrize("tokens", [45, 3000])
def test_short_sums_at_real_sizes_flip_codes_but_cost_no_accuracy(backend, weight_format, tokens):
    experts = quantize(random_experts(8, 2880, 1472), weight_format)
    x, sizes = normal(0, (tokens, 2880)), jnp.zeros(8, int).at[3].set(tokens)
    product = grouped_matmul(x, experts.w_up, sizes, None, jnp.float32, backend=backend)
    exact_x, routes = x.astype(jnp.float32), random_routes(tokens, 8, 2)
    assert_close(product, grouped_matmul(exact_x, experts.w_up, sizes, backend="xla"), 2e-3)

    y = moe_jax.apply_experts(x, *routes, experts, backend=backend)
    expected, unrounded = (
        moe_jax.apply_experts(exact_x, *routes, each, backend="reference")
        for each in (experts, dequantize(experts))
    )
    assert_close(y, expected, 2e-2)
    assert jnp.linalg.norm(y - unrounded) < 1.01 * jnp.linalg.norm(expected - unrounded)


@on("xla", *KERNELS)
@pytest.mark.slow
def test_gradients_pass_straight_through_both_roundings(backend):
    experts, (ids, weights) = (
        quantize(random_experts(2, 128), FORMATS["int4"]),
        random_routes(40, 2, 1),
    )

    def gradients(backend, x):
        run = functools.partial(moe_jax.apply_experts, experts=experts, backend=backend)
        return jax.vjp(lambda x, weights: run(x, ids, weights), x, weights)[1](x)[0]

    x = normal(0, (40, 128))
    assert_close(gradients(backend, x), gradients("reference", x.astype(jnp.float32)), 1e-2)


@on("xla", *TRITON)
def test_so_does_that_of_float32_rows_in_grouped_matmul(backend):
    lhs, rhs = normal(0, (40, 128), jnp.float32), quantize(normal(1, (2, 128, 64)), FORMATS["int4"])
    dx = jax.grad(lambda lhs: grouped_matmul(lhs, rhs, [40, 0], backend=backend).sum())(lhs)
    assert_close(dx[:1], dequantize(rhs)[:1].sum(2), 1e-3)


@pytest.mark.parametrize("parallel", [None, "ep", "tp"])
@pytest.mark.slow
def test_a_stored_layer_is_switched_without_rounding_and_shares_its_checkpoints(parallel):
    axes = {"ep": {"expert": 2}, "tp": {"tensor": 2}}.get(parallel)
    settings = {"parallel": axes and parallel_over(**axes), "rngs": nnx.Rngs(0)}
    small = quantize(moe_jax.MoE(64, 64, 4, 2, **settings), "int4", group_size=32, zero_point=True)
    fast, x = quantize(small, "int4", activations="fp8"), normal(0, (8, 64), jnp.float32)
    assert fast.weight_format == FORMATS["int4_zero"]
    for other in fast, quantize(fast, "int4"), quantize(fast, "int4", activations="fp8"):
        states = (nnx.to_pure_dict(nnx.state(each)) for each in (other, small))
        jax.tree.map(np.testing.assert_array_equal, *states)

    restored = moe_jax.MoE(64, 64, 4, 2, weight_format=fast.weight_format, **settings)
    nnx.update(restored, nnx.state(small))
    np.testing.assert_array_equal(restored(x), fast(x))
    assert 0.01 < jnp.linalg.norm(fast(x) - small(x)) / jnp.linalg.norm(small(x)) < 0.1


@pytest.mark.slow
def test_training_in_it_gives_the_outputs_of_quantize():
    trained = moe_jax.MoE(64, 64, 4, 2, compute_format=FORMATS["nvfp4"], rngs=nnx.Rngs(0))
    x = normal(0, (8, 64), jnp.float32)
    np.testing.assert_array_equal(trained(x), quantize(trained, FORMATS["nvfp4"])(x))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda w: quantize(w, "int8", activations="fp8"), "int8 has no choice of activations"),
        (lambda w: quantize(w, "int4", activations="int8"), "activations must be one of fp8"),
        (lambda w: quantize(w, FORMATS["int4"], activations="fp8"), "inside it"),
        (lambda w: quantize(quantize(w, "int4"), FORMATS["int4_zero"]), "already quantised"),
    ],
)
def test_names_the_cause(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use(jnp.ones((1, 64, 8)))


@needs_triton
@pytest.mark.slow
@pytest.mark.compile
@pytest.mark.parametrize(("card", "name"), [("H100", "mxfp4"), ("L40S", "int4"), ("A100", "nvfp4")])
def test_triton_uses_the_fp8_cores_where_there_are_any(card, name):
    matmuls = clean_matmuls(card, layer, *operands(8192, weight_format=FORMATS[name]))
    assert all((".e4m3.e4m3" in kernel.ptx) == CARDS[card].has_fp8 for kernel in matmuls)
