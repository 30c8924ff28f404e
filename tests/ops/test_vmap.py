"""With weights that are not mapped, `vmap` folds its axis into the tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.marks import slow_except
from tests.support.meshes import STRATEGIES, parallel_over
from tests.support.targets import assume_h100, slowly_interpreted


def scratch_of_gradient(function, weights, *rows):
    gradient = jax.grad(lambda *a: function(*a).astype(jnp.float32).sum())
    return jax.jit(gradient).lower(weights, *rows).compile().memory_analysis().temp_size_in_bytes


def mapped(function):
    return lambda weights, *rows: jax.vmap(functools.partial(function, weights))(*rows)


@pytest.mark.parametrize("dispatch", slow_except([None, *STRATEGIES], None))
@pytest.mark.ci_sample("all_to_all", "direct")
def test_the_gradient_needs_the_scratch_of_one_call(dispatch):
    parallel = dispatch and parallel_over(dispatch, expert=2)
    layer = moe_jax.MoE(256, 256, 8, 2, parallel=parallel, rngs=nnx.Rngs(0))
    x, call = jnp.zeros((128, 4, 256)), jax.jit(lambda layer, x: layer(x))
    assert scratch_of_gradient(mapped(call), layer, x) < 1.5 * scratch_of_gradient(call, layer, x)


def test_so_does_that_of_a_grouped_matmul():
    def multiply(rhs, lhs, sizes):
        return moe_jax.grouped_matmul(lhs, rhs, sizes)

    rhs, lhs, sizes = jnp.zeros((8, 256, 256)), jnp.zeros((128, 4, 256)), jnp.ones((128, 8), int)
    whole = scratch_of_gradient(multiply, rhs, lhs.reshape(512, 256), sizes[0])
    assert scratch_of_gradient(mapped(multiply), rhs, lhs, sizes) < 2 * whole


@slowly_interpreted
def test_both_passes_have_the_bits_of_one_call(backend):
    ids, weights = (a.reshape(2, 3, 2, 2) for a in random_routes(12, 3, 2))
    x, experts = normal(0, (2, 3, 2, 64)), random_experts(3, bias=True)

    def layer(experts, x, ids, weights):
        return moe_jax.apply_experts(x, ids, weights, experts, backend=backend)

    def passes(function):
        y, pull_back = jax.vjp(lambda e, x, w: function(e, x, ids, w), experts, x, weights)
        return y, pull_back(x)

    actual, expected = (jax.jit(lambda f=f: passes(f))() for f in (mapped(mapped(layer)), layer))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@slowly_interpreted
@pytest.mark.parametrize("sizes_axis", [0, None])
def test_each_element_of_a_grouped_matmul_keeps_its_groups(backend, sizes_axis):
    lhs, rhs = normal(0, (5, 3, 64)), normal(1, (3, 64, 64))
    sizes = np.array([[1, 0, 2], [0, 5, 0], [2, 2, 9]] if sizes_axis == 0 else [2, 0, 1])
    multiply = functools.partial(moe_jax.grouped_matmul, backend=backend)
    actual = jax.vmap(multiply, (1, None, sizes_axis))(lhs, rhs, sizes)
    for i, own in enumerate(np.broadcast_to(sizes, (3, 3))):
        exact = lhs[:, i].astype(jnp.float32)
        assert_close(actual[i], moe_jax.grouped_matmul(exact, rhs, own, backend="reference"))


def test_a_vmap_of_gradients_still_gives_one_for_each_element():
    layer, x = moe_jax.MoE(8, 6, 4, 2, rngs=nnx.Rngs(0)), normal(0, (3, 5, 8), jnp.float32)
    gradient = jax.jit(jax.grad(lambda layer, x: jnp.square(layer(x)).sum()))
    each = jax.vmap(gradient, (None, 0))(layer, x)
    assert_close(each.w_up[1], gradient(layer, x[1]).w_up[...])


def test_past_cudas_grid_tokens_fold_and_gradients_are_refused():
    layer = nnx.eval_shape(
        lambda: moe_jax.MoE(64, 64, 4, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    x = jax.ShapeDtypeStruct((2**16, 2, 64), jnp.bfloat16)
    with assume_h100():
        assert jax.eval_shape(mapped(lambda layer, x: layer(x)), layer, x).shape == x.shape
        with pytest.raises(ValueError, match="up to 65,535 elements on 'hopper', but got 65,536"):
            jax.eval_shape(mapped(jax.grad(lambda layer, x: layer(x).sum())), layer, x)


@pytest.mark.parametrize("dispatch", slow_except(["all_to_all", "ring"], "all_to_all"))
def test_each_element_has_a_capacity_of_its_own(dispatch):
    experts, parallel = random_experts(4, 8, 8, dtype="f4"), parallel_over(dispatch, 1.0, expert=2)
    rows = normal(0, (96, 8), jnp.float32), *random_routes(96, 4, 2)
    rows = [array.reshape(3, 32, -1) for array in rows]
    with jax.default_device(jax.devices("cpu")[0]):
        layer = jax.jit(lambda *rows: moe_jax.apply_experts(*rows, experts, parallel=parallel))
        one_by_one = [layer(*element) for element in zip(*rows, strict=True)]
        np.testing.assert_allclose(jax.vmap(layer)(*rows), one_by_one, atol=1e-5)
