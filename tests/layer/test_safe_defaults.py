"""Ways in which training could go wrong without a sign."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, RoutingRule, dequantize, grouped_matmul, quantize
from tests.support.data import normal, random_experts
from tests.support.marks import slow_except
from tests.support.meshes import make_mesh, parallel_over
from tests.support.targets import with_reference

X = normal(0, (6, 64), jnp.float32)


def test_rngs_is_required():
    with pytest.raises(TypeError, match="rngs"):
        MoE(64, 64, 8, 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda **rule: MoE(64, 64, 8, 1, routing=RoutingRule(**rule), rngs=nnx.Rngs(0)),
        lambda **rule: moe_jax.linen.MoE(64, 64, 8, 1, routing=RoutingRule(**rule)),
        lambda **rule: moe_jax.route(X, 1, RoutingRule("sigmoid", **rule)),
    ],
    ids=["nnx", "linen", "route"],
)
def test_one_expert_a_token_needs_normalize_stated(build):
    with pytest.raises(ValueError, match="With top_k=1, state the routing rule's normalize"):
        build()
    for normalize in True, False:
        jax.eval_shape(lambda normalize=normalize: bool(build(normalize=normalize)))


def test_an_unstated_normalize_reads_as_true():
    assert RoutingRule() == RoutingRule(normalize=True)
    assert "normalize=True" in repr(RoutingRule())


def test_routes_need_weights():
    routes, module = (np.zeros((6, 2), int), None), moe_jax.linen.MoE(64, 64, 8, 2)
    with pytest.raises(TypeError, match="routes' weights are None"):
        MoE(64, 64, 8, 2, rngs=nnx.Rngs(0))(X, routes=routes)
    with pytest.raises(TypeError, match="routes' weights are None"):
        module.init(jax.random.key(0), X, routes=routes)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: grouped_matmul(X, quantize(w, "int4"), jnp.array([3, 3])),
        lambda w: dequantize(quantize(w, "fp8")),
        jax.jit(lambda w: dequantize(quantize(moe_jax.Experts(None, w, w), "mxfp4")).w_up),
    ],
)
def test_quantize_refuses_a_gradient_unless_it_is_stopped(use):
    w = normal(1, (2, 64, 64), jnp.float32)
    with pytest.raises(TypeError, match="pass through quantize have no gradient"):
        jax.eval_shape(jax.grad(lambda w: use(w).sum()), w)
    jax.eval_shape(jax.grad(lambda w: use(jax.lax.stop_gradient(w)).sum()), w)


def test_weights_quantised_inside_the_loss_pass_gradients_to_x():
    w, sizes = normal(1, (2, 64, 64), jnp.float32), jnp.array([6, 0])
    dx = jax.grad(lambda x, w: grouped_matmul(x, quantize(w, "int4"), sizes).sum())(X, w)
    np.testing.assert_allclose(dx[0], dequantize(quantize(w, "int4"))[0].sum(1), atol=1e-5)


@pytest.mark.parametrize("part", [lambda layer: layer, lambda layer: layer.experts])
def test_conversions_own_their_arrays(part):
    extras = {"use_bias": True, "use_selection_bias": True, "shared_intermediate_size": 8}
    source = part(MoE(64, 64, 2, 2, **extras, rngs=nnx.Rngs(0)))
    for convert in dequantize, lambda weights: quantize(weights, "int8"), dequantize:
        result = convert(source)
        for array in jax.tree.leaves(source):
            array.delete()  # As donating does.
        assert not any(array.is_deleted() for array in jax.tree.leaves(result))
        source = result


@pytest.mark.parametrize("transform", [lambda step: step, nnx.jit], ids=["eager", "jit"])
def test_the_selection_bias_of_a_layer_cast_to_bfloat16_still_moves(transform):
    layer = MoE(8, 8, 2, 2, use_selection_bias=True, rngs=nnx.Rngs(0))
    nnx.update(layer, jax.tree.map(lambda a: jnp.full_like(a, 2, jnp.bfloat16), nnx.state(layer)))

    def step(layer):
        bias = layer.selection_bias
        bias[...] = moe_jax.update_selection_bias(bias[...], jnp.array([9, 1]), rate=1e-3)

    for _ in range(3):
        transform(step)(layer)
    np.testing.assert_allclose(layer.selection_bias[...], [1.997, 2.003], rtol=1e-6)


def identities(**settings):
    """y = x, by way of the routed experts, and again by way of the shared one."""
    return MoE(
        2, 2, 2, 2,
        activation="identity", use_bias=True, shared_intermediate_size=2, dtype=jnp.bfloat16,
        kernel_init=lambda _, shape, dtype: jnp.broadcast_to(jnp.eye(2, dtype=dtype), shape),
        rngs=nnx.Rngs(0), backend="xla", **settings,
    )  # fmt: skip


def sum_gradients(call, layer):
    """Of two tokens, which give each parameter a gradient of 256 and one of 1."""
    x, dy = jnp.ones((2, 2)), jnp.array([[256.0], [1.0]])
    routes = np.array([[0, 1]] * 2), np.ones((2, 2), np.float32)
    gradients = jax.jit(jax.grad(lambda layer: (call(layer, x, routes) * dy).sum()))(layer)
    for prefix in "", "shared_":
        for name in "w_up", "w_down", "b_up", "b_down":
            np.testing.assert_array_equal(getattr(gradients, prefix + name)[...], 257, name)


@pytest.mark.parametrize("axis", ["data", "fsdp"])
def test_devices_gradients_add_up_in_the_parameters_dtype(axis):
    layer = identities(parallel=parallel_over(**{axis: 2}))
    sum_gradients(lambda layer, x, routes: layer(x, routes=routes), layer)


def test_so_they_do_in_the_users_own_shard_map():
    specs = jax.P(), jax.P("data"), jax.P("data")
    call = jax.shard_map(
        lambda layer, x, routes: layer(x, routes=routes),
        mesh=make_mesh(data=2),
        in_specs=specs,
        out_specs=jax.P("data"),
    )
    sum_gradients(call, identities())


@with_reference
@pytest.mark.parametrize("weight_input", slow_except([False, True], False))
def test_a_nan_gradient_reaches_only_its_tokens_experts(backend, weight_input):
    ids, weights = np.array([[0], [1]]), np.full((2, 1), 0.5, np.float32)

    def layer(x, weights, experts):
        return moe_jax.apply_experts(x, ids, weights, experts, "swiglu", weight_input, backend)

    y, pull_back = jax.vjp(layer, normal(0, (2, 64)), weights, random_experts(2, bias=True))
    for gradient in jax.tree.leaves(pull_back(jnp.ones_like(y).at[0].set(jnp.nan))):
        assert jnp.isnan(gradient[0]).all()
        assert jnp.isfinite(gradient[1]).all()


def test_rows_with_no_group_stay_out_of_the_references_gradient():
    lhs, sizes = jnp.ones((32, 8)).at[16:].set(jnp.nan), jnp.array([8, 8])
    gradient = jax.grad(lambda rhs: grouped_matmul(lhs, rhs, sizes, backend="reference").sum())
    np.testing.assert_array_equal(gradient(jnp.ones((2, 8, 8))), 8)


def precisions_in_gradient(loss, *arguments):
    with jax.default_matmul_precision(None):
        text = jax.jit(jax.grad(loss, range(len(arguments)))).lower(*arguments).as_text()
    found = re.findall(r"dot_general.*?(HIGHEST|: \()", text)
    assert len(found) >= 2
    return set(found)


def test_a_grouped_matmuls_precision_reaches_its_backward_pass():
    def loss(lhs, rhs):
        return grouped_matmul(lhs, rhs, jnp.array([3, 3]), "highest", backend="xla").sum()

    assert precisions_in_gradient(loss, X, jnp.ones((2, 64, 8))) == {"HIGHEST"}


@pytest.mark.parametrize("dispatch", [None, "ragged", "ring"])
def test_so_does_one_that_is_set_inside_the_loss(dispatch):
    parallel = dispatch and parallel_over(dispatch, expert=2)
    layer = MoE(64, 8, 2, 2, backend="xla", parallel=parallel, rngs=nnx.Rngs(0))

    def loss(layer, x):
        with jax.default_matmul_precision("highest"):
            return layer(x).sum()

    assert precisions_in_gradient(loss, layer, X) == {"HIGHEST"}
