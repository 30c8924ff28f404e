"""Plain codes, in and out."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import QuantizedArray, WeightFormat, dequantize, quantize
from tests.support.data import normal
from tests.support.formats import FORMATS, OPTIONS
from tests.support.marks import slow_except


@pytest.mark.parametrize(
    "weight_format", slow_except([*FORMATS, *OPTIONS.values()], WeightFormat("nvfp4")), ids=str
)
def test_codes_go_out_and_come_back_bit_for_bit(weight_format):
    small = quantize(normal(0, (2, 200, 3)), weight_format)
    plain = small.to_codes()
    assert plain["codes"].shape == (2, 200, 3)
    again = QuantizedArray.from_codes(**plain)
    assert jax.tree.structure(again) == jax.tree.structure(small)
    jax.tree.map(np.testing.assert_array_equal, again, small)


def test_a_users_own_integers_mean_what_the_guide_says():
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 16, (64, 5)), rng.integers(0, 16, (2, 5))
    scales = rng.random((2, 5)).astype(np.float16)
    w = QuantizedArray.from_codes(codes, scales, WeightFormat("int4", 32, True), zero_points=zeros)
    expected = (codes - zeros.repeat(32, 0)) * np.float32(scales).repeat(32, 0)
    np.testing.assert_array_equal(dequantize(w), expected)


CODES, SCALE = np.ones((16, 1), np.int8), np.ones((1, 1), np.float32)
MISTAKES = {
    "To make signed ones unsigned, add 8": lambda make: make(-CODES, SCALE, "int4"),
    "between 0 and 255, but go from 256": lambda make: make(np.full((2, 1), 256), SCALE, "int8"),
    "codes must hold integers": lambda make: make(CODES * 1.0, SCALE, "int4"),
    "codes must be float8_e4m3fn": lambda make: make(CODES, SCALE, "fp8"),
    "scales must be finite": lambda make: make(CODES, SCALE * np.nan, "int8"),
    "scales must be float32[1, 1]": lambda make: make(CODES, SCALE[0], "int8"),
    "needs global_scale": lambda make: make(CODES, SCALE.astype(jnp.float8_e4m3fn), "nvfp4"),
    "has no zero_points": lambda make: make(CODES, SCALE, "int4", zero_points=CODES[:1]),
    "must not be negative": lambda make: make(
        CODES, (-SCALE).astype(jnp.float8_e4m3fn), "nvfp4", global_scale=np.float32(1)
    ),
    "Rescale the weights": lambda make: make(CODES, np.uint8([[200]]), "mxfp4"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        MISTAKES[message](QuantizedArray.from_codes)
