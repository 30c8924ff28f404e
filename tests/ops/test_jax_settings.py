"""The layer works under the stricter settings that some code bases switch on."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests.support.compiler import compile_for_h100, spec
from tests.support.data import assert_close, normal
from tests.support.meshes import STRATEGIES, parallel_over
from tests.support.targets import needs_triton
from tests.support.triton_compiler import compile_kernels

slow = pytest.mark.slow
X = normal(0, (8, 128))


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def build(**settings):
    extras = dict.fromkeys(["use_bias", "use_router_bias", "use_selection_bias"], True)
    extras |= {"shared_intermediate_size": 8, "param_dtype": jnp.bfloat16}
    return moe_jax.MoE(128, 128, 4, 2, **extras, **settings, rngs=nnx.Rngs(0))


def step(layer, x):
    def loss(layer, x):
        # Derivative rules inside a `jit` are traced late, when the layer's call has returned.
        y, aux = jax.jit(lambda layer, x: layer(x, return_aux=True))(layer, x)
        return y.astype(jnp.float32).sum() + aux.load_balance_loss, aux.tokens_per_expert

    gradients, loads = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
    return gradients, moe_jax.update_selection_bias(layer.selection_bias[...], loads)


@pytest.mark.parametrize("weight_format", [None, "int4", "mxfp4_fp8"])
def test_strict_promotion(weight_format):
    with strict_promotion():
        (_, dx), _ = jax.eval_shape(lambda: step(build(weight_format=weight_format), X))
    assert (dx.shape, dx.dtype) == (X.shape, X.dtype)


@slow
@pytest.mark.parametrize("dispatch", STRATEGIES)
def test_strict_promotion_on_a_mesh(dispatch):
    parallel = parallel_over(dispatch, expert=2)
    with strict_promotion():
        (_, dx), _ = jax.eval_shape(lambda: step(build(weight_format="fp8", parallel=parallel), X))
    assert (dx.shape, dx.dtype) == (X.shape, X.dtype)


@slow
@pytest.mark.compile
@needs_triton
@pytest.mark.parametrize("weight_format", [None, "fp8_block", "int4"])
@pytest.mark.ci_sample("fp8_block")
def test_strict_promotion_in_the_kernels(weight_format):
    layer = nnx.eval_shape(lambda: build(weight_format=weight_format))
    with strict_promotion():
        hopper = compile_for_h100(step, layer, spec(8, 128)).kernels
        triton = compile_kernels("A100", step, layer, spec(8, 128))
    for kernels in hopper, triton:
        assert "moe_activation_gradient" in {kernel.name for kernel in kernels}


def test_weights_and_biases_may_be_float64():
    layer, x = moe_jax.MoE(8, 6, 4, 2, rngs=nnx.Rngs(0)), normal(0, (3, 8), jnp.float32)
    ids, loads = np.array([[0, 1]] * 3), np.array([3, 3, 0, 0])
    expected = layer(x, routes=(ids, np.full((3, 2), 0.5, np.float32)))
    with jax.enable_x64():
        assert_close(layer(x, routes=(ids, jnp.full((3, 2), 0.5))), expected)
        assert moe_jax.update_selection_bias(jnp.zeros(4), loads, 1).tolist() == [-1, -1, 1, 1]
