"""What the layer computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, RoutingRule
from tests.support.data import assert_close, normal
from tests.support.targets import CARD, TRITON, on, slowly_interpreted, with_reference

EVERYTHING = {
    "routing": RoutingRule("sigmoid", num_groups=2, top_groups=1, scale=2.5),
    "use_bias": True,
    "use_router_bias": True,
    "use_selection_bias": True,
    "shared_intermediate_size": 96,
    "use_shared_gate": True,
    "bias_init": nnx.initializers.normal(0.5),
}


def make_layer(backend="xla", top_k=2, seed=0, **settings):
    settings = {"param_dtype": jnp.bfloat16} | settings
    return MoE(64, 64, 4, top_k, backend=backend, rngs=nnx.Rngs(seed), **settings)


def exact(array):
    return array[...].astype(jnp.float32)


def swiglu_mlp(x, w_gate, w_up, w_down):
    return (jax.nn.silu(x @ exact(w_gate)) * (x @ exact(w_up))) @ exact(w_down)


@slowly_interpreted
def test_every_setting_at_once_matches_reference(backend):
    x = normal(0, (2, 3, 64))
    layer, reference = make_layer(backend, **EVERYTHING), make_layer("reference", **EVERYTHING)
    y, aux = nnx.jit(lambda layer, x: layer(x, return_aux=True))(layer, x)
    expected, expected_aux = reference(exact(x), return_aux=True)
    assert y.dtype == jnp.bfloat16
    assert_close(y, expected)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), aux, expected_aux)


@with_reference
@pytest.mark.parametrize("use_shared_gate", [False, True])
def test_scale_multiplies_only_the_routed_part(backend, use_shared_gate):
    shared = {"shared_intermediate_size": 96, "use_shared_gate": use_shared_gate}
    layer, x = make_layer(backend, routing=RoutingRule(scale=2.5), **shared), normal(0, (6, 64))
    routes = moe_jax.route(exact(x) @ exact(layer.w_router), 2, backend="reference")
    routed = moe_jax.apply_experts(exact(x), *routes, layer.experts, backend="reference")
    always = swiglu_mlp(exact(x), layer.shared_w_gate, layer.shared_w_up, layer.shared_w_down)
    if use_shared_gate:
        always *= jax.nn.sigmoid(exact(x) @ exact(layer.shared_w_router))
    assert_close(layer(x), 2.5 * routed + always)


@with_reference
def test_a_weight_on_the_input_is_not_applied_again(backend):
    layer = make_layer(backend, top_k=1, routing=RoutingRule(normalize=True, weight_input=True))
    x, routes = normal(0, (6, 64)), (jnp.full((6, 1), 3), jnp.full((6, 1), 0.25))
    expected = swiglu_mlp(0.25 * exact(x), layer.w_gate[3], layer.w_up[3], layer.w_down[3])
    assert_close(layer(x, routes=routes), expected)


@with_reference
@pytest.mark.slow
def test_masked_tokens_count_for_nothing_even_if_nan(backend):
    layer, x = make_layer(backend, **EVERYTHING), normal(0, (6, 64))
    mask = jnp.array([True, False, True, True, False, True])
    y, aux = layer(jnp.where(mask[:, None], x, jnp.nan), mask=mask, return_aux=True)
    expected, expected_aux = make_layer("reference", **EVERYTHING)(exact(x[mask]), return_aux=True)
    assert_close(y[mask], expected)
    np.testing.assert_array_equal(y[~mask], 0)
    np.testing.assert_array_equal(aux.expert_ids[~mask], -1)
    np.testing.assert_array_equal(aux.router_logits[~mask], 0)
    for name in ("load_balance_loss", "z_loss", "tokens_per_expert", "dropped"):
        np.testing.assert_allclose(getattr(aux, name), getattr(expected_aux, name), rtol=1e-5)


@on("reference", "xla")
@pytest.mark.slow
def test_masked_tokens_touch_no_gradient(backend):
    layer = make_layer(backend, **EVERYTHING, param_dtype=jnp.float32)
    x = normal(0, (4, 64), jnp.float32)

    def loss(layer, x, mask):
        y, aux = layer(x, mask=mask, return_aux=True)
        return (y**2).sum() + aux.load_balance_loss + aux.z_loss

    padded = nnx.grad(loss)(layer, x.at[3].set(jnp.nan), jnp.array([1, 1, 1, 0]))
    plain = nnx.grad(loss)(layer, x[:3], None)
    jax.tree.map(lambda a, b: assert_close(a.ravel(), b.ravel(), 1e-4), padded, plain)


def test_aux_follows_its_formulas():
    layer, x = make_layer(param_dtype=jnp.float32), normal(0, (50, 64), jnp.float32)
    _, aux = layer(x, return_aux=True)
    logits = x @ layer.w_router[...]
    counts = np.bincount(np.ravel(jax.lax.top_k(logits, 2)[1]), minlength=4)
    balance = 4 * (counts / 100 * jax.nn.softmax(logits).mean(0)).sum()
    np.testing.assert_array_equal(aux.tokens_per_expert, counts)
    np.testing.assert_allclose(aux.load_balance_loss, balance, rtol=1e-5)
    np.testing.assert_allclose(aux.z_loss, (jax.nn.logsumexp(logits, 1) ** 2).mean(), rtol=1e-5)
    assert aux.dropped == 0


@pytest.mark.parametrize("tokens", [0, 3])
def test_with_no_real_token_everything_is_zero(tokens):
    layer = make_layer(**EVERYTHING)
    y, aux = layer(normal(0, (tokens, 64)), mask=jnp.zeros(tokens, bool), return_aux=True)
    assert y.shape == (tokens, 64)
    assert not y.any()
    assert aux.load_balance_loss == aux.z_loss == aux.tokens_per_expert.sum() == 0


@slowly_interpreted
def test_own_routes_give_the_same_result(backend):
    layer, x = make_layer(backend), normal(0, (6, 64))
    np.testing.assert_array_equal(layer(x, routes=layer.route(x)), layer(x))


def test_the_selection_bias_steers_the_choice_but_not_the_weights():
    layer = make_layer(routing=RoutingRule("sigmoid", normalize=False), use_selection_bias=True)
    layer.selection_bias[...] = jnp.array([0.0, 5.0, 0.0, 10.0])
    x = normal(0, (6, 64))
    ids, weights = layer.route(x)
    assert ids.tolist() == [[3, 1]] * 6
    assert_close(weights, jax.nn.sigmoid(exact(x) @ exact(layer.w_router))[:, [3, 1]])


def test_the_router_bias_adds_to_the_logits():
    layer = make_layer(use_router_bias=True, bias_init=nnx.initializers.normal(1.0))
    _, aux = layer(jnp.zeros((1, 64)), return_aux=True)
    np.testing.assert_array_equal(aux.router_logits[0], exact(layer.b_router))


@pytest.mark.parametrize(
    ("x_dtype", "param_dtype", "dtype", "expected"),
    [
        (jnp.bfloat16, jnp.float32, None, jnp.float32),
        (jnp.float32, jnp.bfloat16, None, jnp.float32),
        (jnp.float32, jnp.float32, jnp.bfloat16, jnp.bfloat16),
        (jnp.float16, jnp.float16, None, jnp.float16),
    ],
)
def test_dtypes_promote_as_in_flax(x_dtype, param_dtype, dtype, expected):
    layer = make_layer(dtype=dtype, param_dtype=param_dtype, shared_intermediate_size=8)
    y, aux = jax.eval_shape(lambda x: layer(x, return_aux=True), normal(0, (3, 64), x_dtype))
    assert (y.dtype, aux.router_logits.dtype) == (expected, jnp.float32)


@on("xla", CARD, *TRITON)  # Pallas's interpreter's callbacks cannot be batched.
@pytest.mark.slow
def test_vmap_and_scan_over_stacked_layers(backend):
    def build(key):
        return make_layer(backend, seed=key, use_bias=True, bias_init=nnx.initializers.normal(0.5))

    stack, x = nnx.vmap(build)(jax.random.split(jax.random.key(0), 3)), normal(0, (3, 6, 64))
    singles = [jax.tree.map(lambda array, i=i: array[i], stack) for i in range(3)]
    expected = jnp.stack([layer(x[i]) for i, layer in enumerate(singles)])
    for transform in (nnx.vmap, nnx.scan):
        y = transform(lambda layer, x: layer(x), in_axes=(0, 0), out_axes=0)(stack, x)
        assert_close(y, expected)
    assert_close(jax.vmap(lambda x: singles[0](x))(x), singles[0](x))
