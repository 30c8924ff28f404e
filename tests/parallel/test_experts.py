"""`apply_experts` on eight CPU devices gives one device's outputs and gradients."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.formats import FORMATS, name_of
from tests.support.marks import slow_except
from tests.support.meshes import STRATEGIES, make_mesh, parallel_over

pytestmark = pytest.mark.usefixtures("on_the_cpu")
every_strategy = pytest.mark.parametrize("dispatch", STRATEGIES)
EXPERTS = random_experts(8, 16, 12, dtype=jnp.float32, bias=True)


def results(parallel, ids, weights, experts=EXPERTS, **options):
    def run(x, weights, experts):
        def layer(x, weights, experts):
            return moe_jax.apply_experts(x, ids, weights, experts, parallel=parallel, **options)

        y, pull_back = jax.vjp(layer, x, weights, experts)
        return y, pull_back(normal(9, y.shape, y.dtype))

    return jax.jit(run)(normal(0, (len(ids), experts.hidden_size), jnp.float32), weights, experts)


def check(parallel, ids, weights, experts=EXPERTS, kept=None, **options):
    actual = results(parallel, ids, weights, experts, **options)
    ids = ids if kept is None else np.where(kept, ids, -1)
    expected = results(None, ids, weights, experts, **options | {"backend": "reference"})
    for mine, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if wanted.dtype == jnp.float32:
            assert_close(np.ravel(mine), np.ravel(wanted), 1e-5)


@pytest.mark.parametrize("dispatch", slow_except(STRATEGIES, "all_to_all", "direct", "all_gather"))
def test_every_kind_of_axis_at_once(dispatch):
    ids, weights = random_routes(21, 8, 3)
    ids[0], ids[1] = [-1, 8, 2**31 - 1], [5, 5, -(2**31)]
    check(parallel_over(dispatch, fsdp=2, expert=2, tensor=2), ids, weights)


@every_strategy
@pytest.mark.slow
@pytest.mark.ci_sample("all_to_all", "ragged", "direct")
def test_one_rank_gets_every_token_over_several_rounds(dispatch, small_rounds):
    ids, weights = random_routes(38, 2, 2)
    check(parallel_over(dispatch, data=2, expert=4), ids + 2, weights, weight_input=True)


@pytest.mark.slow
def test_a_direct_dispatch_with_one_token_and_no_weights():
    check(parallel_over("direct", expert=8), random_routes(1, 8, 4)[0], None)


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", ["all_to_all", "ragged", "ring", "all_gather"])
@pytest.mark.parametrize(
    "sizes",
    [{"expert": 8}, {"tensor": 2, "expert": 4}, {"data": 2, "fsdp": 2, "expert": 2}],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 67])
@pytest.mark.ci_sample("1-*'tensor'*-ring", "67-*'tensor'*-all_*", "67-*'fsdp'*")
def test_more_meshes(dispatch, sizes, tokens, small_rounds):
    check(parallel_over(dispatch, **sizes), random_routes(tokens, 8, 4)[0], None)


@pytest.mark.parametrize("sizes", [{"tensor": 4, "data": 2}, {"fsdp": 8}], ids=str)
def test_with_no_expert_axis(sizes):
    check(parallel_over(**sizes), *random_routes(5, 8, 2), backend="reference")


@pytest.mark.slow
def test_a_role_may_have_several_axes_and_an_axis_none():
    parallel = moe_jax.Parallel(make_mesh(a=2, unused=2, b=2), ("a", "b"), dispatch="ring")
    check(parallel, *random_routes(12, 8, 2))


def test_the_down_bias_counts_once():
    experts = dataclasses.replace(jax.tree.map(jnp.zeros_like, EXPERTS), b_down=jnp.ones((8, 16)))
    routes = np.int32([[0, 7]]), np.float32([[0.25, 0.75]])
    y = moe_jax.apply_experts(jnp.ones((1, 16)), *routes, experts, parallel=parallel_over(tensor=2))
    np.testing.assert_array_equal(y, 1)


@pytest.mark.parametrize(
    "dispatch",
    ["all_to_all", *(pytest.param(s, marks=pytest.mark.slow) for s in list(STRATEGIES)[1:])],
)
def test_a_capacity_drops_each_devices_latest_pairs(dispatch):
    ids, weights = random_routes(48, 3, 2)
    kept = np.zeros(ids.shape, bool)
    for own_ids, own_kept in zip(ids.reshape(4, -1), kept.reshape(4, -1), strict=True):
        for expert in range(8):
            own_kept[np.flatnonzero(own_ids == expert)[:4]] = True  # ⌈1.1 · 12 · 2 / 8⌉
    assert 0 < kept.sum() < kept.size
    check(parallel_over(dispatch, 1.1, expert=4), ids, weights, kept=kept)


@pytest.mark.parametrize(
    ("weight_format", "dispatch"),
    [
        pytest.param(
            f, s, marks=() if f.name == "fp8_block" else pytest.mark.slow, id=f"{name_of(f)}-{s}"
        )
        for i, f in enumerate(FORMATS)
        for s in [list(STRATEGIES)[i % 4], *["direct"] * (f.name in ("fp8", "mxfp4_fp8", "nvfp4"))]
    ],
)
@pytest.mark.ci_sample("fp8-all_to_all", "mxfp4_fp8-direct", "int4+zero-*", "int8-ring")
def test_weight_formats(weight_format, dispatch):
    experts = moe_jax.quantize(random_experts(2, 256, 256, dtype=jnp.float32), weight_format)
    # Under a tensor axis, fp8's scale for a row of the down projection covers only a shard.
    sizes = {"fsdp": 2, "expert": 2} | ({} if weight_format.name == "fp8" else {"tensor": 2})
    routes = random_routes(8, 2, 2)
    (y, gradients), (expected, wanted) = (
        results(parallel, *routes, experts) for parallel in (parallel_over(dispatch, **sizes), None)
    )
    for pair in zip((y, *gradients[:2]), (expected, *wanted[:2]), strict=True):
        assert_close(*pair, 1e-5)


def apply(experts=EXPERTS, **sizes):
    x = jnp.ones((2, experts.hidden_size))
    moe_jax.apply_experts(x, *random_routes(2, 2, 1), experts, parallel=parallel_over(**sizes))


def apply_under(mesh):
    with jax.set_mesh(mesh):
        apply(data=2, expert=2)


MISTAKES = {
    "must be in the mesh's order, ('a', 'b')": lambda: moe_jax.MoE(
        4, 4, 4, 2, parallel=moe_jax.Parallel(make_mesh(a=2, b=2), ("b", "a")), rngs=nnx.Rngs(0)
    ),
    "Use the same one": lambda: apply_under(make_mesh(data=1, expert=4)),
    "the number of experts, 8, evenly. These numbers of devices would work: 1, 2, 4, 8.": (
        lambda: apply(expert=3)
    ),
    "384, into whole blocks of 128. These numbers of devices would work: 1, 3.": (
        lambda: apply(moe_jax.quantize(random_experts(3, 128, 384), "fp8_block"), tensor=2)
    ),
    "fsdp_axis has 3 devices": lambda: apply(fsdp=3),
    "'x' is named twice": lambda: moe_jax.Parallel(expert_axis="x", tensor_axis="x"),
    "a name, a tuple of names or None": lambda: moe_jax.Parallel(data_axis=["x"]),
    "must be positive": lambda: moe_jax.Parallel(capacity_factor=0),
    "dispatch must be one of auto, all_to_all": lambda: moe_jax.Parallel(dispatch="mail"),
    "mesh must be a jax.sharding.Mesh": lambda: moe_jax.Parallel("expert"),
    "Parallel has no mesh": lambda: moe_jax.MoE(
        4, 4, 2, 2, parallel=moe_jax.Parallel(), rngs=nnx.Rngs(0)
    ),
    "expert_axis must be one of data, but got 'x'": (
        lambda: moe_jax.MoE(
            4, 4, 2, 2, parallel=moe_jax.Parallel(make_mesh(data=2), "x"), rngs=nnx.Rngs(0)
        )
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        MISTAKES[message]()
