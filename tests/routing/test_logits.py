"""The router's matmul, in each of the forms that it takes on a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import MoE
from moe_jax._routing.logits import logits_of
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.data import assert_close, normal
from tests.support.targets import CARD, assume_h100, mistaken_for_an_h100, on


def plain_logits(x, w):
    return jnp.dot(x.astype(jnp.float32), w.astype(jnp.float32), precision="highest")


@pytest.mark.parametrize(
    "shape", [(320,), (1, 1, 384), (2, 3, 320), (5, 704), (1025, 64), (1, 40), (0, 64)], ids=str
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_has_float32s_precision_and_gradients(shape, dtype):
    x, w = normal(0, shape, dtype), normal(1, (shape[-1], 6), dtype)
    d_logits = normal(2, (*shape[:-1], 6), jnp.float32)

    @jax.jit
    def with_gradients(x, w, d_logits):
        logits, pull_back = jax.vjp(logits_of, x, w)
        return logits, *pull_back(d_logits)

    with assume_h100():
        logits, dx, dw = with_gradients(x, w, d_logits)
    x, w, d_logits = (np.asarray(array, np.float64) for array in (x, w, d_logits))
    assert logits.dtype == jnp.float32
    assert_close(logits, x @ w)
    assert_close(dx, d_logits @ w.T)
    assert_close(dw, x.reshape(-1, shape[-1]).T @ d_logits.reshape(-1, 6))


@pytest.mark.parametrize("tokens", [256, 1025])
def test_a_float32_router_keeps_its_precision_in_bfloat16_matmuls(tokens):
    x, w = normal(0, (tokens, 128)), normal(1, (128, 6), jnp.float32)
    with assume_h100():
        lowered = jax.jit(lambda x, w: logits_of(x, w)).lower(x, w)
    assert re.search(r"dot_general.*xbf16>, tensor<.*x18xbf16>", lowered.as_text())
    expected = np.asarray(x, np.float64) @ np.asarray(w, np.float64)
    assert_close(lowered.compile()(x, w), expected, 5e-7)


def test_a_sharded_width_is_not_cut_up():
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    x, w = normal(0, (3, 192)), normal(1, (192, 6))
    expected = logits_of(x, w)
    x, w = (
        jax.device_put(a, jax.NamedSharding(mesh, layout))
        for a, layout in ((x, jax.P()), (w, jax.P("model")))
    )
    with assume_h100():
        assert_close(logits_of(x, w), expected)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_single_tokens_under_vmap_are_one_matmul(in_axes):
    x = normal(0, (5, 320) if in_axes[0] == 0 else (320,))
    w = normal(1, (5, 320, 6) if in_axes[1] == 0 else (320, 6))

    def with_gradients(multiply):
        logits, pull_back = jax.vjp(jax.vmap(multiply, in_axes), x, w)
        return logits, *pull_back(logits)

    with assume_h100():
        text = jax.jit(jax.vmap(logits_of, in_axes)).lower(x, w).as_text()
        actual = jax.jit(lambda: with_gradients(logits_of))()
    assert "dot_general" in text
    assert "reduce" not in text
    jax.tree.map(assert_close, actual, jax.jit(lambda: with_gradients(plain_logits))())


def test_one_token_for_each_device_of_a_shard_map():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    x, w = normal(0, (2, 192)), normal(1, (192, 6))

    def gradients(multiply, x):
        return jax.jit(jax.grad(lambda x, w: jnp.square(multiply(x, w)).sum(), (0, 1)))(x, w)

    expected, rows = gradients(plain_logits, x), jax.P("data")
    with assume_h100(), jax.set_mesh(mesh):
        sharded = jax.shard_map(logits_of, in_specs=(rows, jax.P()), out_specs=rows)
        actual = gradients(sharded, jax.device_put(x, rows))
    jax.tree.map(assert_close, jax.device_get(actual), expected)


def make_layer(**settings):
    layer = MoE(384, 64, 40, 3, use_router_bias=True, **settings, rngs=nnx.Rngs(0))
    layer.b_router[...] = normal(1, (40,), jnp.float32)
    return layer


@on("interpreted", CARD)
def test_the_gating_kernel_adds_up_one_tokens_terms(backend):
    x, route = normal(0, (3, 1, 384)), jax.jit(MoE.route)
    ids, weights = route(make_layer(backend="reference"), x)
    layer = make_layer(backend=backend)
    for own_ids, own_weights in route(layer, x[0]), jax.vmap(route, (None, 0))(layer, x):
        np.testing.assert_array_equal(own_ids.ravel(), ids.ravel()[: own_ids.size])
        assert_close(own_weights.ravel(), weights.ravel()[: own_ids.size])


@pytest.mark.compile
@pytest.mark.slow
@pytest.mark.parametrize(("settings", "is_fused"), [({}, True), ({"logit_cap": 5.0}, False)])
def test_xla_then_has_one_launch(settings, is_fused):
    report = compile_for_h100(
        MoE.route, nnx.eval_shape(lambda: make_layer(**settings)), spec(1, 384)
    )
    assert_clean(report, "gating")
    assert (report.hlo.partition("ENTRY")[2].count(" fusion(") == 1) == is_fused


def test_stacked_routers_that_were_traced_for_a_card_lower_for_the_cpu():
    layers, x = jax.tree.map(lambda array: array[None], make_layer()), normal(0, (1, 384))
    route = jax.vmap(MoE.route, (0, None))
    with mistaken_for_an_h100():
        traced = jax.jit(lambda *arguments: route(*arguments)).trace(layers, x)
    assert "top_k_gating" in str(traced.jaxpr)
    np.testing.assert_array_equal(
        traced.lower().compile()(layers, x)[0], jax.jit(route)(layers, x)[0]
    )
