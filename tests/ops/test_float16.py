"""A result that float16 can hold is right, even if the values on the way to it do not fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests.support.data import (
    assert_close,
    assert_matches_reference,
    normal,
    random_experts,
    random_routes,
)
from tests.support.marks import slow_except
from tests.support.targets import CARD, TRITON_CARD, on, with_reference

EYE = np.eye(64, dtype=np.float16)[None]
# With x = 320, what overflows: the activation and its matrices' factors, gate first.
CASES = {
    "output": ("identity", None, 1, 320),
    "activation": ("swiglu", 1, 1, 1),
    "product": ("identity", None, 320, 1),
}


def layer_for(case, backend, weight_format=None):
    activation, *factors = CASES[case]
    experts = moe_jax.Experts(*(factor and EYE * np.float16(factor) for factor in factors))
    experts = moe_jax.quantize(experts, weight_format) if weight_format else experts
    routes = np.zeros((2, 1), int), np.full((2, 1), 1 / 8, np.float32)
    return lambda x: moe_jax.apply_experts(x, *routes, experts, activation, backend=backend)


X, EXPECTED = np.full((2, 64), 320, np.float16), np.full((2, 64), 12_800)


@with_reference
@pytest.mark.parametrize("case", slow_except(CASES, "activation"))
def test_an_experts_output_of_102400_with_a_weight_of_an_eighth(backend, case):
    np.testing.assert_array_equal(layer_for(case, backend)(X), EXPECTED)


@pytest.mark.slow
def test_in_a_training_step(backend):
    y, pull_back = jax.vjp(layer_for("activation", backend), X)
    np.testing.assert_array_equal(y, EXPECTED)
    np.testing.assert_array_equal(pull_back(np.ones_like(X))[0], np.full((2, 64), 80))


@pytest.mark.slow
@pytest.mark.parametrize("weight_format", ["int8", "mxfp4", "fp8", "fp8_block"])
def test_with_quantised_experts(backend, weight_format):
    assert_close(layer_for("activation", backend, weight_format)(X), EXPECTED)


def test_in_the_shared_expert():
    settings = {"shared_intermediate_size": 64, "param_dtype": jnp.float16}
    layer = moe_jax.MoE(
        64, 64, 2, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0), **settings
    )
    layer.shared_w_gate[...] = layer.shared_w_up[...] = EYE[0]
    layer.shared_w_down[...] = EYE[0] / 8
    np.testing.assert_array_equal(layer(X), EXPECTED)


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize("tokens", [1, 20, 300, 3000])
@pytest.mark.parametrize("weight_format", [None, "int8"])
def test_every_height_of_tile(backend, tokens, weight_format):
    experts = random_experts(8, 2112, 320, dtype=jnp.float16, bias=True)
    experts = moe_jax.quantize(experts, weight_format) if weight_format else experts
    x = normal(0, (tokens, 2112), jnp.float16)
    assert_matches_reference(backend, x, *random_routes(tokens, 8, 2), experts)
