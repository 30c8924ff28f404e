"""The oracle itself, against formulas written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._experts.activations import ACTIVATIONS
from tests.support.data import assert_close, normal, random_experts


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def clamped(gate, up):
    gate = np.minimum(gate, 1.5)
    return gate * sigmoid(1.7 * gate) * (np.clip(up, -1.5, 1.5) + 0.5)


FORMULAS = {
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    moe_jax.ClampedSwiGLU(alpha=1.7, beta=0.5, limit=1.5): clamped,
    "relu": lambda up: np.maximum(up, 0),
    "relu2": lambda up: np.maximum(up, 0) ** 2,
    "gelu": gelu,
    "silu": lambda up: up * sigmoid(up),
    "identity": lambda up: up,
}


def test_every_activation_has_a_formula():
    assert set(ACTIVATIONS) < set(FORMULAS)


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("activation", FORMULAS, ids=str)
def test_apply_experts_is_the_documented_sum(activation, weight_input):
    formula = FORMULAS[activation]
    gated = formula.__code__.co_argcount == 2
    experts = random_experts(3, 8, 12, dtype=jnp.float32, gated=gated, bias=True)
    x, weights = normal(0, (4, 8), jnp.float32), np.asarray(normal(1, (4, 2), jnp.float32))
    ids = np.array([[0, 2], [1, 1], [-1, 2], [3, 0]])
    w = jax.tree.map(lambda array: np.asarray(array, np.float64), experts)

    expected = np.zeros(x.shape)
    for (t, j), e in np.ndenumerate(ids):
        if 0 <= e < 3:
            row = np.asarray(x[t], np.float64) * (weights[t, j] if weight_input else 1)
            gate = [row @ w.w_gate[e] + w.b_gate[e]] if gated else []
            y = formula(*gate, row @ w.w_up[e] + w.b_up[e]) @ w.w_down[e] + w.b_down[e]
            expected[t] += y * (1 if weight_input else weights[t, j])

    y = moe_jax.apply_experts(x, ids, weights, experts, activation, weight_input, "reference")
    assert_close(y, expected)


def test_route_is_deepseeks_rule():
    logits, bias = normal(0, (20, 12), jnp.float32), normal(1, (12,), jnp.float32, 0.2)
    rule = moe_jax.RoutingRule("sigmoid", num_groups=4, top_groups=2, scale=2.5)
    ids, weights = moe_jax.route(logits, 3, rule, bias, backend="reference")
    for t, scores in enumerate(sigmoid(np.asarray(logits, np.float64))):
        merit = scores + np.asarray(bias)
        groups = sorted(range(4), key=lambda g: -sum(sorted(merit[3 * g : 3 * g + 3])[1:]))[:2]
        best = sorted((e for e in range(12) if e // 3 in groups), key=lambda e: -merit[e])[:3]
        assert ids[t].tolist() == best
        assert_close(weights[t], 2.5 * scores[best] / scores[best].sum())


@pytest.mark.parametrize("normalize", [False, True])
def test_route_is_softmax_then_top_k(normalize):
    logits = normal(0, (20, 12), jnp.float32)
    scores, best = jax.lax.top_k(jax.nn.softmax(logits), 3)
    rule = moe_jax.RoutingRule(normalize=normalize)
    ids, weights = moe_jax.route(logits, 3, rule, backend="reference")
    np.testing.assert_array_equal(ids, best)
    assert_close(weights, scores / scores.sum(1, keepdims=True) if normalize else scores)
