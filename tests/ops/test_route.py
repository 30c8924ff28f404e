import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax import RoutingRule, route
from tests.support.data import assert_close, normal
from tests.support.targets import with_reference


def assert_routes_like_reference(backend, logits, top_k, rule, bias):
    ids, weights = route(logits, top_k, rule, bias, backend=backend)
    expected_ids, expected_weights = route(logits, top_k, rule, bias, backend="reference")
    assert (ids.dtype, weights.dtype) == (jnp.int32, jnp.float32)
    np.testing.assert_array_equal(ids, expected_ids)
    assert_close(weights, expected_weights)


@pytest.mark.parametrize(
    ("experts", "top_k", "rule", "has_bias"),
    [
        (64, 8, RoutingRule(normalize=False), False),
        (256, 8, RoutingRule("sigmoid", num_groups=8, top_groups=4, scale=2.5), True),
        (16, 1, RoutingRule("sigmoid", normalize=False), False),
        (6, 2, RoutingRule(num_groups=6, top_groups=3), False),
        (1, 1, RoutingRule(normalize=True), False),
        (40, 40, RoutingRule(), True),
        (1024, 10, RoutingRule(), False),
    ],
)
def test_matches_reference(backend, experts, top_k, rule, has_bias):
    bias = normal(1, (experts,), jnp.float32, 0.1) if has_bias else None
    assert_routes_like_reference(backend, normal(0, (7, experts), jnp.float32), top_k, rule, bias)


@settings(max_examples=6)
@given(data=st.data())
@pytest.mark.slow
def test_random_rules_match_reference(backend, data):
    groups, size = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 20))
    rule = RoutingRule(
        score=data.draw(st.sampled_from(["softmax", "sigmoid"])),
        normalize=data.draw(st.booleans()),
        num_groups=groups,
        top_groups=data.draw(st.integers(1, groups)),
    )
    top_k = data.draw(st.integers(1, min(8, rule.top_groups * size)))
    logits = normal(data.draw(st.integers(0, 99)), (5, groups * size))  # bfloat16 makes ties.
    bias = normal(1, (groups * size,), jnp.float32, 0.1) if data.draw(st.booleans()) else None
    assert_routes_like_reference(backend, logits, top_k, rule, bias)


@with_reference
@pytest.mark.parametrize(
    "rule", [RoutingRule(), RoutingRule("sigmoid", num_groups=4, top_groups=2)]
)
def test_a_row_that_is_not_finite_gets_distinct_ids_and_spoils_no_other(backend, rule):
    logits = normal(0, (5, 8), jnp.float32)
    spoiled = logits.at[1].set(jnp.nan).at[2].set(-jnp.inf).at[3].set(jnp.inf)
    ids, weights = route(spoiled, 4, rule, backend=backend)
    clean_ids, clean_weights = route(logits, 4, rule, backend=backend)
    for row in ids.tolist():
        assert len(set(row) & set(range(8))) == 4
    np.testing.assert_array_equal(ids[::4], clean_ids[::4])
    np.testing.assert_array_equal(weights[::4], clean_weights[::4])


@with_reference
def test_nan_ranks_last(backend):
    logits = jnp.array([[-jnp.nan, 1.0, -5.0, jnp.nan]])
    assert route(logits, 3, backend=backend)[0].tolist() == [[1, 2, 0]]


@with_reference
def test_a_rejected_group_never_wins(backend):
    bias = jnp.full(8, -2.0).at[4:6].set(-1.5)
    rule = RoutingRule("sigmoid", num_groups=4, top_groups=1)
    ids, weights = route(jnp.zeros((1, 8)), 2, rule, bias, backend=backend)
    assert ids.tolist() == [[4, 5]]
    np.testing.assert_allclose(weights, 0.5, rtol=1e-6)


@with_reference
def test_scores_that_underflow_still_normalise(backend):
    _, weights = route(jnp.full((2, 8), -200.0), 4, RoutingRule("sigmoid"), backend=backend)
    np.testing.assert_allclose(weights, 0.25, rtol=1e-6)


@with_reference
def test_ties_go_to_the_lowest_ids(backend):
    logits = jnp.array([[1.0] * 8, [-0.0, 0.0] * 4])
    assert route(logits, 4, backend=backend)[0].tolist() == [[0, 1, 2, 3]] * 2


@with_reference
def test_saturated_scores_still_rank_by_logit(backend):
    ids, _ = route(jnp.array([[30.0, 50.0, 40.0]]), 2, RoutingRule("sigmoid"), backend=backend)
    assert ids.tolist() == [[1, 2]]


def test_leading_axes_and_no_tokens(backend):
    assert_routes_like_reference(backend, normal(0, (2, 3, 8)), 2, RoutingRule(), None)
    assert route(jnp.zeros((0, 8)), 2, backend=backend)[0].shape == (0, 2)


def test_weights_are_differentiable(backend):
    def gradient(backend):
        def loss(logits):
            return (route(logits, 2, backend=backend)[1] ** 2).sum()

        return jax.grad(loss)(normal(0, (4, 8), jnp.float32))

    assert_close(gradient(backend), gradient("reference"), 1e-4)
