"""What `quantize` rounds to, and how it is stored."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax import QuantizedArray, WeightFormat, dequantize, quantize
from moe_jax._quant.array import quantize_matrix
from moe_jax._quant.rounding import E2M1, E4M3, encode_e2m1
from tests.support.data import normal
from tests.support.formats import FORMATS, every_format

E4M3_TYPE, E2M1_TYPE = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def cast(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(np.float32)


def per_block(reduce, w, height, width):
    """Each element's block's reduction."""
    result = np.empty_like(w)
    for i in range(0, w.shape[0], height):
        for j in range(0, w.shape[1], width):
            result[i : i + height, j : j + width] = reduce(w[i : i + height, j : j + width])
    return result


def stored_scales(small, height, width):
    scales = np.asarray(small.scales).astype(np.float32)
    return scales.repeat(height, 0).repeat(width, 1)[: small.shape[0], : small.shape[1]]


def largest(block):
    return np.abs(block).max()


@pytest.fixture
def w():
    """No block size divides its shape, and its rows' magnitudes vary."""
    return np.asarray(
        normal(0, (300, 140), jnp.float32) * jnp.exp(normal(1, (300, 1), jnp.float32))
    )


@pytest.mark.parametrize(("small_float", "dtype"), [(E4M3, E4M3_TYPE), (E2M1, E2M1_TYPE)])
def test_rounding_is_ml_dtypes_cast_at_and_beside_every_tie(small_float, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    values = values[np.isfinite(values)]
    values = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    rounded = np.asarray(jax.jit(small_float.round)(values))
    np.testing.assert_array_equal(rounded.view(np.uint32), cast(values, dtype).view(np.uint32))
    if small_float is E2M1:
        codes = cast(values, dtype).astype(dtype).view(np.uint8)
        np.testing.assert_array_equal(encode_e2m1(values), codes)


@pytest.mark.parametrize(("name", "block"), [("fp8", (300, 140)), ("fp8_block", (128, 128))])
def test_fp8(w, name, block):
    small = quantize(w, name)
    scales = stored_scales(small, *block)
    np.testing.assert_allclose(scales, per_block(largest, w, *block) / 448, rtol=2e-7)
    np.testing.assert_array_equal(dequantize(small), cast(w / scales, E4M3_TYPE) * scales)


@pytest.mark.parametrize(
    ("weight_format", "top"),
    [(WeightFormat("int8"), 127), *((WeightFormat("int4", n), 7) for n in (32, 64, 128, None))],
)
def test_symmetric_integers(w, weight_format, top):
    small, height = quantize(w, weight_format), weight_format.group_size or 300
    scales = stored_scales(small, height, 1)
    np.testing.assert_allclose(scales, per_block(largest, w, height, 1) / top, rtol=2e-7)
    np.testing.assert_array_equal(dequantize(small), np.round(w / scales) * scales)


def test_zero_points_at_both_ends():
    w = np.stack([np.arange(16), -np.arange(16), np.arange(16) - 4], axis=1) * np.float32(0.25)
    small = quantize(w, "int4", zero_point=True)
    assert small.zero_points.tolist() == [[0, 15, 4]]
    np.testing.assert_array_equal(dequantize(small), w)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp4_fp8"])
def test_mxfp4_follows_the_ocp_rule(w, name):
    small = quantize(w, name)
    exponents = np.floor(np.log2(per_block(largest, w, 32, 1))) - 2
    np.testing.assert_array_equal(stored_scales(small, 32, 1), exponents + 127)
    np.testing.assert_array_equal(
        dequantize(small), cast(w / 2**exponents, E2M1_TYPE) * 2**exponents
    )


def test_nvfp4(w):
    small = quantize(w, "nvfp4")
    overall, scales = np.asarray(small.global_scale), stored_scales(small, 16, 1)
    np.testing.assert_allclose(overall, largest(w) / (6 * 448), rtol=2e-7)
    np.testing.assert_array_equal(
        scales, cast(per_block(largest, w, 16, 1) / 6 / overall, E4M3_TYPE)
    )
    expected = cast(w / (scales * overall), E2M1_TYPE) * scales * overall
    np.testing.assert_array_equal(dequantize(small), expected)


def test_a_block_scale_is_not_rounded_to_a_power_of_two():
    codes = jnp.ones((1, 128, 128), jnp.float8_e4m3fn)
    small = QuantizedArray(codes, jnp.full((1, 1), 0.3), format=WeightFormat("fp8_block"))
    np.testing.assert_array_equal(dequantize(small), np.float32(0.3))


@every_format
def test_zeros_and_a_huge_outlier(weight_format):
    w = normal(0, (3, 256, 8), jnp.float32).at[0].set(0).at[1, :128].set(0)
    w = w.at[2, 5, 5].set(1e38).at[2, 6, 5].set(-1e38)
    # Beneath `quantize`, which refuses such weights in some formats.
    small = jax.vmap(lambda matrix: quantize_matrix(matrix, weight_format))(w)
    back = dequantize(small)
    assert jnp.isfinite(small.scales.astype(jnp.float32)).all()
    assert jnp.isfinite(back).all()
    assert not back[0].any()
    assert not back[1, :128].any()
    # A scale fits the largest weight exactly, unless it is a power of two or spans ±7.5 steps.
    nearest = [2.0**126] if "mx" in weight_format.name else [1e38]
    nearest = [7e38 / 7.5, 8e38 / 7.5] if weight_format.zero_point else nearest
    assert float(back[2, 5, 5]) in [pytest.approx(each, rel=1e-6) for each in nearest]


@every_format
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_under_jit_a_weight_that_is_not_finite_stays_visible(weight_format, bad):
    w = np.ones((64, 8), np.float32)
    w[0, 0] = bad
    assert not np.isfinite(jax.jit(lambda w: dequantize(quantize(w, weight_format)))(w)[0, 0])


@settings(max_examples=12)
@given(st.sampled_from(FORMATS), st.lists(st.integers(1, 3), max_size=2), st.integers(1, 200))
@pytest.mark.slow
def test_any_shape_comes_back_near_itself(weight_format, stack, depth):
    w = normal(0, (*stack, depth, 20))
    small = quantize(w, weight_format)
    assert small.shape == w.shape
    error = np.linalg.norm(dequantize(small) - w) / np.linalg.norm(w.astype(jnp.float32))
    assert error < {"int8": 0.01, "fp8": 0.04, "fp8_block": 0.04}.get(weight_format.name, 0.2)


@pytest.mark.parametrize(
    ("name", "bits"), [("fp8_block", 8.002), ("int4", 4.25), ("mxfp4", 4.25), ("nvfp4", 4.5)]
)
def test_bits_per_weight(name, bits):
    small = jax.eval_shape(lambda: quantize(jnp.zeros((4, 1024, 1024)), name))
    assert 8 * small.nbytes / (4 * 2**20) == pytest.approx(bits, abs=1e-3)


def column(name, words, scales):
    """Dequantises one column of one block, whose codes are written out by hand."""
    codes, scales = np.array([[words]], np.uint32), np.reshape(scales, (-1, 1))
    return np.ravel(dequantize(QuantizedArray(codes, scales, format=WeightFormat(name))))


def test_the_integer_layouts_are_as_documented():
    int8 = column("int8", [*[0x80808080] * 3, 0x84828381, *[0x80808080] * 4], np.float32(1))
    assert {k: v for k, v in enumerate(int8) if v} == {10: 1, 11: 2, 26: 3, 27: 4}
    int4 = column("int4", [*[0x88888888] * 6, 0x0FDB7ECA, 0x88888888], np.float32(1))
    expected = {6: 2, 22: 4, 38: 6, 54: -1, 7: 3, 23: 5, 39: 7, 55: -8}
    assert {k: v for k, v in enumerate(int4) if v} == expected


def test_fp4_words_are_a_few_shifts_from_bfloat16():
    words = np.random.default_rng(0).integers(0, 2**32, 8, np.uint32)
    halves = words[[0, 2, 4, 6, 1, 3, 5, 7]].view(np.uint16)
    slots = [
        *((halves << shift) & 0x81C0 for shift in (0, 3, 6)),
        (halves << 1) & 0x8000 | (halves >> 5) & 0x0100 | (halves >> 4) & 0x00C0,
    ]
    values = np.concatenate(slots).view(ml_dtypes.bfloat16).astype(np.float64) * 2.0**126
    np.testing.assert_array_equal(column("mxfp4", words, np.uint8([127, 127])), values)


@every_format
def test_quantising_needs_scratch_for_one_expert_only(weight_format):
    def scratch(experts):
        w = jax.ShapeDtypeStruct((experts, 256, 256), jnp.bfloat16)
        compiled = jax.jit(lambda w: quantize(w, weight_format)).lower(w).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(128) < 1.5 * scratch(4)
