"""Latent spaces, norms, scales, tables and identity experts, in both modules and on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, RoutingRule
from tests.stored.cases import variables_of
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.data import assert_close, normal
from tests.support.meshes import make_mesh, roles_of
from tests.support.targets import CARD, TRITON_CARD, XLA_SLOW, on

SIZES = 96, 64, 4, 2
EVERYTHING = {
    **dict.fromkeys(["use_router_norm", "needs_router_input", "use_expert_scale"], True),
    **dict.fromkeys(["use_latent_norm", "use_output_bias", "use_output_norm"], True),
    "routing": RoutingRule("sqrtsoftplus"),
    "activation": moe_jax.SoftcappedSwiGLU(1.5, 2.5),
    "logit_scale": 0.7,
    "logit_cap": 2.0,
    "routing_table_size": 7,
    "num_identity_experts": 2,
    "latent_size": 64,
    "shared_intermediate_size": 16,
    "shared_activation": jax.nn.softplus,
    "shared_scale": 0.5,
    "norm_epsilon": 0.1,
    "bias_init": jax.nn.initializers.normal(0.5),
}
X = normal(0, (2, 5, 96), jnp.float32)
MASK = np.arange(10).reshape(2, 5) != 3
INPUTS = {
    "router_input": normal(1, X.shape, jnp.float32).at[0, 3].set(jnp.nan),
    "token_ids": np.arange(10).reshape(2, 5) % 7,
    "mask": MASK,
}


def build(**settings):
    return MoE(*SIZES, **EVERYTHING | settings, rngs=nnx.Rngs(0))


def abstract(**settings):
    return nnx.eval_shape(lambda: MoE(*SIZES, **settings, rngs=nnx.Rngs(0)))


@nnx.jit
def value_and_gradients(layer, x):
    def loss(layer, x):
        y, aux = layer(x, **INPUTS, return_aux=True)
        return (y * X).sum() + aux.load_balance_loss, y

    (_, y), gradients = nnx.value_and_grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
    return y, gradients


def assert_all_close(actual, expected, tolerance):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.asarray(other).any()
        assert_close(np.ravel(one), np.ravel(other), tolerance)


@functools.cache
def by_the_reference():
    return value_and_gradients(build(backend="reference"), X)


def test_follows_the_formulas_in_both_modules():
    layer = nnx.eval_shape(build)
    floats = nnx.state(layer, nnx.Param)
    nnx.update(layer, jax.tree.map(lambda a: normal(a.size, a.shape, a.dtype, 0.3), floats))
    layer.routing_table.set_value(table := jnp.arange(14).reshape(7, 2) * 5 % 6)
    p = nnx.to_pure_dict(nnx.state(layer))

    def normed(x, name):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * p[f"{name}_norm_scale"]

    @jax.jit
    def formulas(x, router_input, ids):
        logits = 2 * jnp.tanh(0.7 * normed(router_input, "router") @ p["w_router"] / 2)
        scores = jnp.sqrt(jax.nn.softplus(logits)) * jax.nn.one_hot(ids, 6).sum(1)
        weights = scores / scores.sum(1, keepdims=True) * p["expert_scale"]
        latent = x @ p["w_latent_in"]
        each = layer.activation(latent @ p["w_gate"], latent @ p["w_up"]) @ p["w_down"]
        total = jnp.einsum("te,eth->th", weights, jnp.concat([each, jnp.stack([latent] * 2)]))
        shared = 0.5 * jax.nn.softplus(x @ p["shared_w_up"]) @ p["shared_w_down"]
        return normed(
            normed(total, "latent") @ p["w_latent_out"] + shared + p["b_output"], "output"
        )

    expected = formulas(X[MASK], INPUTS["router_input"][MASK], table[INPUTS["token_ids"][MASK]])
    y = jax.jit(lambda layer: layer(X, **INPUTS))(layer)
    assert_close(y[MASK], expected)
    assert not y[~MASK].any()
    linen = moe_jax.linen.MoE(*SIZES, **EVERYTHING)
    assert_close(
        jax.jit(lambda variables: linen.apply(variables, X, **INPUTS))(variables_of(layer)), y
    )


@on(XLA_SLOW, CARD, TRITON_CARD)
def test_gradients_on_each_back_end(backend):
    actual = value_and_gradients(build(backend=backend, dtype=jnp.bfloat16), X)
    assert_all_close(actual, by_the_reference(), 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "sizes"), [("Auto", {"expert": 2, "tensor": 2}), ("Explicit", {"fsdp": 2})]
)
@pytest.mark.ci_sample("Auto-*")
def test_on_a_mesh(axis_type, sizes):
    expected, mesh = (
        by_the_reference(),
        make_mesh(getattr(jax.sharding.AxisType, axis_type), **sizes),
    )
    with jax.set_mesh(mesh):
        layer = build(parallel=moe_jax.Parallel(**roles_of(mesh)))
        actual = value_and_gradients(layer, np.asarray(X))
    assert_all_close(actual, expected, 1e-4)


@pytest.mark.slow
def test_stacked_quantised_and_restored(tmp_path):
    def make(key):
        weight_format = moe_jax.WeightFormat("fp8", per_channel=True)
        return MoE(*SIZES, **EVERYTHING, weight_format=weight_format, rngs=nnx.Rngs(key))

    stack = nnx.jit(nnx.vmap(make))(jax.random.split(jax.random.key(0), 2))
    graph, shapes = nnx.split(nnx.eval_shape(lambda: nnx.clone(stack)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(stack))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "saved", shapes))
    scanned = nnx.scan(lambda layer: layer(X, **INPUTS), in_axes=0, out_axes=0)(restored)
    second = jax.tree.map(lambda array: array[1], stack)
    assert_close(scanned[1], jax.jit(lambda layer: layer(X, **INPUTS))(second))


@pytest.mark.slow
def test_a_layers_own_ids_give_its_output_and_its_router_gradient():
    layer = MoE(*SIZES, rngs=nnx.Rngs(0))

    @nnx.jit
    def result(layer, ids):
        return nnx.value_and_grad(lambda layer: (layer(X, expert_ids=ids) * X).sum())(layer)

    assert_all_close(result(layer, layer.route(X)[0]), result(layer, None), 1e-5)


def test_a_new_table_takes_the_experts_in_turn_and_has_none_for_unknown_tokens():
    module = moe_jax.linen.MoE(8, 8, 3, 2, routing_table_size=3)
    x, tokens = jnp.ones((5, 8)), jnp.array([0, 1, 2, 3, -1])
    run = functools.partial(module.init_with_output, method="route")
    ((ids, weights), _) = jax.jit(run)(jax.random.key(0), x, token_ids=tokens)
    assert ids.tolist() == [[0, 1], [2, 0], [1, 2], [-1, -1], [-1, -1]]
    np.testing.assert_allclose(weights.sum(1), [1, 1, 1, 0, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "inputs", "message"),
    [
        ({"needs_router_input": True}, {}, "needs router_input"),
        ({"routing_table_size": 3}, {}, "needs token_ids"),
        ({}, {"token_ids": INPUTS["token_ids"]}, "this one has none"),
        ({"routing_table_size": 3}, {"token_ids": MASK[0] * 1}, "token_ids must have shape"),
        ({}, {"router_input": X[0]}, "router_input must have shape"),
        ({}, {"routes": (1, 1), "expert_ids": 1}, "routes and expert_ids each choose"),
        ({"use_latent_norm": True}, {}, "needs a latent space"),
        ({"routing_table_size": 3, "use_selection_bias": True}, {}, "table makes the choice"),
        ({"logit_cap": 0}, {}, "logit_cap must be positive"),
    ],
)
def test_what_does_not_fit(settings, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda layer: layer(X, **inputs), abstract(**settings))


LARGE = {
    "22 of 512": ((4096, 2688, 512, 22), {"latent_size": 1024, "activation": "relu2"}),
    "16 of 896": (
        (7168, 3072, 896, 16),
        {"latent_size": 3584, "activation": moe_jax.SoftcappedSwiGLU(), "weight_format": "mxfp4"},
    ),
}
ROUTER = {"routing": RoutingRule("sigmoid"), "use_selection_bias": True}


@pytest.mark.slow
@pytest.mark.compile
@pytest.mark.parametrize("name", LARGE)
def test_many_experts_and_choices_stay_in_the_kernels(name):
    sizes, settings = LARGE[name]
    layer = nnx.eval_shape(
        lambda: MoE(*sizes, **settings, **ROUTER, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    report = compile_for_h100(lambda layer, x: layer(x), layer, spec(512, sizes[0]))
    assert_clean(report, "gating", "sort", "up", "down", "combine")
    assert " while(" not in report.hlo


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("tokens", [1, 300])
def test_many_experts_and_choices_on_a_card(backend, name, tokens):
    (_, _, *counts), settings = LARGE[name]
    settings = settings | ROUTER | {"latent_size": 128, "param_dtype": jnp.bfloat16}
    layer, x = MoE(256, 128, *counts, **settings, rngs=nnx.Rngs(0)), normal(0, (tokens, 256))
    layer.backend = "reference"
    expected = layer(x)
    layer.backend = backend
    assert_close(layer(x), expected, 1e-2)
