import jax
import jax.extend
import pytest

import moe_jax
from moe_jax._backends import xla
from moe_jax._backends.base import Recipe, Routed
from moe_jax._experts.activations import Activation
from tests.support.data import normal, random_experts, random_routes


@pytest.mark.parametrize("experts", [8, 64, 512])
def test_rows_multiplied_follow_tokens_times_top_k(experts):
    tokens, top_k, tiles = 2048, 4, []

    def count_rows(up):
        jax.debug.callback(lambda up: tiles.append(len(up)), up)
        return up

    operands = normal(0, (tokens, 8)), *random_routes(tokens, experts, top_k)
    weights = random_experts(experts, 8, 8, gated=False)
    xla.apply_experts(Routed(*operands), weights, Recipe(Activation(count_rows, is_gated=False)))
    jax.effects_barrier()
    assert tokens * top_k <= sum(tiles) < 2 * tokens * top_k


def test_no_loop_of_the_gradient_makes_an_array_the_size_of_all_experts():
    x, routes, experts = normal(0, (64, 8)), random_routes(64, 32, 2), random_experts(32, 8, 24)

    def loss(experts):
        return moe_jax.apply_experts(x, *routes, experts, backend="xla").sum()

    def makers(jaxpr, in_loop=False):
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if in_loop and any(out.aval.shape == experts.w_up.shape for out in equation.outvars):
                yield name
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from makers(inner, in_loop or name == "scan")

    # Only the updates in place.
    assert set(makers(jax.make_jaxpr(jax.grad(loss))(experts).jaxpr)) == {"scatter-add"}
