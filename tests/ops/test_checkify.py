"""`checkify` finds no fault in a call that has none."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import checkify

import moe_jax
from tests.support.data import normal
from tests.support.marks import slow_except
from tests.support.targets import CARD, TRITON_CARD, on

everywhere = on("xla", pytest.param("reference", marks=pytest.mark.slow), CARD, TRITON_CARD)


def assert_no_report(function, *arguments):
    error, _ = jax.jit(checkify.checkify(function, checkify.index_checks))(*arguments)
    assert error.get() is None


def check_layer(**settings):
    layer = moe_jax.MoE(
        64, 64, 4, 2, use_bias=True, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **settings
    )

    def loss(x):
        y, aux = layer(x, mask=jnp.arange(6) < 5, return_aux=True)
        return y.sum() + aux.load_balance_loss

    assert_no_report(lambda x: (loss(x), jax.grad(loss)(x)), normal(0, (6, 64)))


@everywhere
@pytest.mark.parametrize(
    "weight_format", slow_except([None, moe_jax.WeightFormat("fp8", input_scale=True)], None)
)
def test_the_layer(backend, weight_format):
    check_layer(backend=backend, weight_format=weight_format)


@everywhere
def test_grouped_matmul(backend):
    def total(lhs, rhs):
        return moe_jax.grouped_matmul(lhs, rhs, jnp.array([0, 3, 0]), backend=backend).sum()

    assert_no_report(jax.value_and_grad(total, (0, 1)), normal(0, (4, 64)), normal(1, (3, 64, 64)))
