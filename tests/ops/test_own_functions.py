"""The newer scores and activations, and those that a user gives as functions, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import ClampedSwiGLU, Experts, RoutingRule, SoftcappedSwiGLU, apply_experts, route
from moe_jax._base.elementwise import simplified
from moe_jax._experts.activations import resolve_activation
from tests.ops.test_gradients import check
from tests.ops.test_route import assert_routes_like_reference
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.targets import (
    CARD,
    INTERPRETED_SLOW,
    TRITON,
    TRITON_CARD,
    XLA_SLOW,
    assume_card,
    assume_h100,
    needs_triton,
    on,
)


@jax.custom_jvp
def with_a_slope_of_its_own(x):
    return jax.nn.relu(x)


with_a_slope_of_its_own.defjvps(lambda change, _, x: change * jax.nn.sigmoid(x))


def of_many_operations(gate, up):
    bent = jnp.where((up > 1) | ~(up > -1), jnp.sign(up) * jnp.sqrt(jnp.abs(up) + 1), up**3)
    bent += 0.1 * (up**2.0 + (1 + jnp.abs(up)) ** 1.5)
    return (jax.nn.mish(gate) + jax.nn.gelu(gate, approximate=False) + jax.nn.elu(gate)) * bent


ACTIVATIONS = {
    "softcapped": SoftcappedSwiGLU(1.5, 2.5),
    "clamped after": ClampedSwiGLU(1.0, 0.0, 0.8, clamp_after=True),
    "own slope": with_a_slope_of_its_own,
    "own": lambda gate, up: jax.nn.softplus(gate) * jax.nn.gelu(up, approximate=False),
}
RULES = {
    "sqrtsoftplus": RoutingRule("sqrtsoftplus", scale=1.5),
    "own": RoutingRule(lambda x: jax.nn.softplus(x) ** 2, normalize=False),
    "best of a group": RoutingRule(num_groups=8, top_groups=3, scores_per_group=1),
    "three of a group": RoutingRule("sigmoid", num_groups=8, top_groups=2, scores_per_group=3),
    "biased logits": RoutingRule("sigmoid", num_groups=4, top_groups=2, bias_logits=True),
    "margin": RoutingRule(normalize=False, margin=0.3),
}
every_activation = pytest.mark.parametrize("name", ACTIVATIONS)


def test_values_of_the_new_activations():
    gate, up = 3 * normal(0, (2, 99), jnp.float32)
    silu = jax.nn.silu(gate)
    expected = jnp.minimum(silu, 0.8) * up.clip(-0.8, 0.8)
    np.testing.assert_allclose(ACTIVATIONS["clamped after"](gate, up), expected, atol=1e-6)
    expected = 1.5 * jnp.tanh(gate / 1.5) * jax.nn.sigmoid(gate) * 2.5 * jnp.tanh(up / 2.5)
    np.testing.assert_allclose(ACTIVATIONS["softcapped"](gate, up), expected, atol=2e-6)


@pytest.mark.parametrize("function", [of_many_operations, jax.grad(of_many_operations)])
def test_a_function_keeps_its_values_in_simple_operations(function):
    arguments = 3 * normal(0, (2, 999), jnp.float32)
    simple = jax.jit(simplified("it", function, 2))(*arguments)[0]
    np.testing.assert_allclose(simple, jax.jit(jax.vmap(function))(*arguments), 1e-5, 3e-6)


def check_gradients(backend, activation):
    experts = random_experts(2, gated=resolve_activation(activation).is_gated)
    check(backend, normal(0, (9, 64)), *random_routes(9, 2, 2), experts, activation=activation)


@on(CARD, *TRITON)
@every_activation
def test_an_activation_and_its_gradients(backend, name):
    check_gradients(backend, ACTIVATIONS[name])


@pytest.mark.slow
@on("xla", "interpreted")
def test_a_function_keeps_its_own_rule_for_gradients(backend):
    check_gradients(backend, with_a_slope_of_its_own)


@on(CARD, TRITON_CARD)
@every_activation
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_an_activation_at_real_sizes(backend, name, tokens):
    activation = ACTIVATIONS[name]
    experts = random_experts(8, 1024, 704, gated=resolve_activation(activation).is_gated)
    arguments = normal(0, (tokens, 1024)), *random_routes(tokens, 8, 2), experts, activation
    expected = apply_experts(arguments[0].astype(jnp.float32), *arguments[1:], backend="reference")
    assert_close(apply_experts(*arguments, backend=backend), expected)


@pytest.mark.parametrize("name", RULES)
@on(XLA_SLOW, INTERPRETED_SLOW, CARD)
def test_a_rule_matches_the_reference(backend, name):
    logits, bias = 2 * normal(0, (7, 40), jnp.float32), normal(1, (40,), jnp.float32, 0.1)
    assert_routes_like_reference(
        backend, logits, 4, RULES[name], None if name == "margin" else bias
    )


@on(XLA_SLOW, INTERPRETED_SLOW, CARD)
def test_sqrtsoftplus_far_from_zero(backend):
    logits = np.float32([[-200, -201, -250], [-19, -21, -30], [-9, -12, -13], [3000, 1, -4]])
    scores = np.sqrt(np.logaddexp(0, logits[:, :2].astype(np.float64)))

    def weights(logits):
        return route(logits, 2, RoutingRule("sqrtsoftplus"), backend=backend)[1]

    np.testing.assert_allclose(weights(logits), scores / scores.sum(1, keepdims=True), rtol=1e-5)
    assert np.isfinite(jax.grad(lambda logits: weights(logits)[:, 0].sum())(logits)).all()


def test_a_score_of_zero_has_a_gradient():
    rule = RoutingRule(jax.nn.relu, normalize=False)
    gradient = jax.grad(lambda logits: route(logits, 2, rule)[1].sum())(jnp.array([2.0, -1, -3]))
    np.testing.assert_allclose(gradient, [1, 0, 0], rtol=1e-6)


def test_given_ids_are_weighed_and_minus_one_is_no_expert():
    logits, ids = jnp.log(jnp.array([[1.0, 6, 1, 2]] * 3)), [[3, 0], [-1, 2], [-1, 9]]
    ids, weights = route(logits, 2, expert_ids=jnp.array(ids))
    assert ids.tolist() == [[3, 0], [-1, 2], [-1, -1]]
    np.testing.assert_allclose(weights, [[2 / 3, 1 / 3], [0, 1], [0, 0]], rtol=1e-6)
    gradient = jax.grad(lambda logits: route(logits, 2, expert_ids=ids)[1][:, 0].sum())(logits)
    np.testing.assert_allclose(gradient, [[-2 / 9, 0, 0, 2 / 9], [0] * 4, [0] * 4], atol=1e-6)


@pytest.mark.parametrize(
    ("make", "function", "message"),
    [
        (resolve_activation, lambda x: x / x.sum(), "element by element, but it uses reduce_sum"),
        (resolve_activation, lambda x: x[::-1], "element by element, but it uses rev"),
        (resolve_activation, lambda a, b, c: a, r"takes \(up\) or \(gate, up\)"),
        (resolve_activation, lambda x: x if x > 0 else 0, "JAX cannot trace the activation"),
        (resolve_activation, lambda x: x > 0, "must return one float32 array"),
        (resolve_activation, lambda x: x * np.ones(3, np.float32), "not over arrays"),
        (RoutingRule, jax.nn.softmax, "the score must work element by element"),
        (RoutingRule, jnp.tanh, "never negative"),
        (RoutingRule, jnp.square, "never fall as the logit rises"),
    ],
)
def test_a_function_that_no_back_end_can_take(make, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(function)


@pytest.mark.parametrize("card", ["H100", pytest.param("A100", marks=needs_triton)])
def test_an_activation_that_only_xla_can_compute(card):
    arguments = normal(0, (3, 64)), *random_routes(3, 2, 2), random_experts(2, gated=False)
    with assume_card(card), pytest.raises(ValueError, match=r"uses sin .*pass backend='xla'"):
        apply_experts(*arguments, activation=jnp.sin)
    assert jax.eval_shape(lambda: apply_experts(*arguments, jnp.sin, backend="xla")).shape == (
        3,
        64,
    )


def test_a_score_that_only_xla_can_compute():
    rule = RoutingRule(lambda x: 2 + jnp.arctan(x))
    with (
        assume_h100(),
        pytest.raises(ValueError, match="cannot compute the score, which uses atan"),
    ):
        route(jnp.ones((3, 4)), 2, rule)


@pytest.mark.slow
@pytest.mark.compile
@pytest.mark.parametrize("name", ["sqrtsoftplus", "own", "best of a group"])
def test_a_rule_compiles_cleanly(name):
    arguments = spec(512, 384, dtype=jnp.float32), spec(384, dtype=jnp.float32)
    report = compile_for_h100(lambda logits, bias: route(logits, 6, RULES[name], bias), *arguments)
    assert_clean(report, "gating")


@pytest.mark.slow
@pytest.mark.compile
def test_a_function_compiles_cleanly_in_both_passes():
    def gradients(x, ids, weights, experts):
        def layer(x, weights):
            return apply_experts(x, ids, weights, experts, lambda gate, up: jax.nn.silu(gate) * up)

        y, pull_back = jax.vjp(layer, x, weights)
        return pull_back(y)

    up, down = spec(64, 2048, 1024), spec(64, 1024, 2048)
    routes = spec(8192, 8, dtype=jnp.int32), spec(8192, 8, dtype=jnp.float32)
    report = compile_for_h100(gradients, spec(8192, 2048), *routes, Experts(up, up, down))
    backward = "activation_gradient", "input_gradient", "combine"
    assert_clean(report, "sort", "up", "down", "combine", *backward)
