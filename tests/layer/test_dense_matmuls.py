"""The matmuls around the routed experts run in 16 bits in both passes, if the layer does."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import moe_jax
from tests.ops.test_gradients import assert_all_close
from tests.support.compiler import compile_for_h100, spec
from tests.support.data import normal

SETTINGS = {"shared_intermediate_size": 64, "use_shared_gate": True, "latent_size": 64}


def make_layer(**settings):
    return moe_jax.MoE(128, 64, 2, 2, rngs=nnx.Rngs(0), **settings)


def gradients(layer, x):
    def loss(layer, x):
        y, aux = layer(x, return_aux=True)
        return (y * jnp.cos(jax.lax.stop_gradient(x))).astype(jnp.float32).sum() + aux.z_loss

    return jax.grad(loss, (0, 1))(layer, x)


@pytest.mark.slow
def test_no_matmul_of_a_training_step_takes_float32():
    layer = nnx.eval_shape(lambda: make_layer(dtype=jnp.bfloat16, backend="xla", **SETTINGS))
    hlo = compile_for_h100(gradients, layer, spec(1024, 128)).hlo
    dtypes = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", hlo))
    matmuls = re.findall(r"custom-call\((%[\w.-]+), (%[\w.-]+).*cublas", hlo)
    assert len(matmuls) > 15
    assert {dtypes[operand] for pair in matmuls for operand in pair} == {"bf16"}


@pytest.mark.slow
def test_float32_parameters_get_gradients_that_are_not_rounded():
    settings, x = {"shared_intermediate_size": 64, "dtype": jnp.bfloat16}, normal(0, (1024, 128))
    actual = jax.jit(gradients)(make_layer(**settings), x)
    expected = jax.jit(gradients)(make_layer(backend="reference", **settings), x)
    assert_all_close(actual, expected, 1e-2)
    for name in "shared_w_gate", "shared_w_down", "w_router":
        gradient = getattr(actual[0], name)[...]
        assert (gradient != gradient.astype(jnp.bfloat16)).mean() > 0.9
