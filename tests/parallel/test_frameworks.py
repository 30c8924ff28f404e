"""The layer as training frameworks call it, on eight virtual devices."""

import contextlib
import functools
import logging
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.meshes import collectives_in, make_mesh, parallel_over

pytestmark = pytest.mark.usefixtures("on_the_cpu")
slow = pytest.mark.slow
SIZES = 16, 12, 8, 2
X = normal(0, (8, 3, 16), jnp.float32)
RULES = ("exp", "expert"), ("embed", "fsdp"), ("mlp", "tensor"), ("layers", None)


def assert_trees_close(actual, expected):
    for mine, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(np.ravel(mine), np.ravel(wanted), 1e-5)


@pytest.mark.parametrize("names", [("exp", "embed", "mlp"), None])
def test_logical_names_split_the_experts_in_linen(names, caplog):
    parallel, init = parallel_over(fsdp=2, expert=2, tensor=2), nn.initializers.lecun_normal()
    module = moe_jax.linen.MoE(
        *SIZES,
        shared_intermediate_size=6,
        kernel_init=nn.with_logical_partitioning(init, names) if names else init,
        parallel=parallel,
    )
    with nn.logical_axis_rules(RULES):
        logical = nn.get_partition_spec(jax.eval_shape(module.init, jax.random.key(0), X))
    shardings = nn.logical_to_mesh_sharding(logical, parallel.mesh, RULES)["params"]
    assert logical["params"]["w_up"] == jax.P("exp", "embed", "mlp")
    assert shardings["w_up"].spec == jax.P("expert", "fsdp", "tensor")
    assert shardings["w_down"].spec == jax.P("expert", "tensor", "fsdp")
    assert shardings["shared_w_down"].spec == jax.P("tensor", "fsdp")
    assert not caplog.messages


@slow
def test_logical_names_in_nnx():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("exp", "embed", "mlp"))
    parallel = parallel_over(fsdp=2, expert=2, tensor=2)
    with nnx.logical_axis_rules(RULES):
        layer = moe_jax.MoE(*SIZES, kernel_init=init, parallel=parallel, rngs=nnx.Rngs(0))
        assert layer.w_down.get_metadata()["out_sharding"] == ("exp", "mlp", "embed")
        assert layer.w_down[...].sharding.spec == jax.P("expert", "tensor", "fsdp")
        assert_trees_close(layer(X), moe_jax.MoE(*SIZES, rngs=nnx.Rngs(0))(X))


def by_vmap(stage):
    return jax.vmap(stage, spmd_axis_name="stage")


def by_shard_map(stage):
    specs = dict.fromkeys(["in_specs", "out_specs"], jax.P("stage"))
    return jax.shard_map(jax.vmap(stage), axis_names={"stage"}, **specs)


def step_of_stages(over_stages, parallel):
    settings = {"use_bias": True, "shared_intermediate_size": 6}
    module, plain = (moe_jax.linen.MoE(*SIZES, **settings, parallel=p) for p in (parallel, None))

    def stage(variables, x):
        y, aux = module.apply(variables, x, return_aux=True)
        return y, aux.load_balance_loss

    def loss(variables, xs):
        ys, balance = over_stages(stage)(variables, xs)
        return jnp.square(ys).sum() + balance.sum(), ys

    @jax.jit
    def step(keys, xs):
        return jax.grad(loss, (0, 1), has_aux=True)(jax.vmap(plain.init)(keys, xs), xs)

    return step(jax.random.split(jax.random.key(0)), normal(1, (2, 8, 40, 16), jnp.float32))


@slow
@pytest.mark.parametrize(
    ("over_stages", "dispatch"),
    [
        *((by_vmap, dispatch) for dispatch in ("all_to_all", "ragged", "direct", None)),
        *((by_shard_map, dispatch) for dispatch in ("all_to_all", "all_gather", "ring", None)),
    ],
)
@pytest.mark.ci_sample("by_vmap-direct", "by_shard_map-all_to_all")
def test_pipeline_stages(over_stages, dispatch, small_rounds):
    parallel = dispatch and moe_jax.Parallel(None, "expert", "tensor", dispatch=dispatch)
    with jax.set_mesh(make_mesh(stage=2, expert=2, tensor=2)):
        actual = step_of_stages(over_stages, parallel)
    assert_trees_close(actual, step_of_stages(jax.vmap, None))


@slow
def test_a_shard_map_may_make_only_some_roles_manual():
    mesh = make_mesh(data=2, expert=4)
    parallel = moe_jax.Parallel(None, "expert", data_axis="data")
    experts, routes = random_experts(8, 16, 12, dtype=jnp.float32), random_routes(24, 8, 2)

    def layer(experts, *rows, **options):
        return moe_jax.apply_experts(*rows, experts, **options)

    def gradients(layer):
        loss = jax.grad(lambda e, x: jnp.square(layer(e, x, *routes)).sum(), (0, 1))
        return jax.jit(loss)(experts, X.reshape(24, 16))

    specs = {"in_specs": (jax.P(), *[jax.P("data")] * 3), "out_specs": jax.P("data")}
    split = functools.partial(layer, parallel=parallel)
    actual = gradients(jax.shard_map(split, mesh=mesh, axis_names={"data"}, **specs))
    assert_trees_close(actual, gradients(layer))


@pytest.mark.parametrize(
    ("axis_type", "is_placed"),
    [
        (AxisType.Auto, False),
        pytest.param(AxisType.Auto, True, marks=slow),
        pytest.param(AxisType.Explicit, True, marks=slow),
    ],
)
def test_data_parallelism_by_in_shardings_alone(axis_type, is_placed, caplog):
    """If no argument is placed, nothing tells of the mesh until the program is lowered."""
    mesh, module = make_mesh(axis_type, data=4), moe_jax.linen.MoE(*SIZES)
    stacked = jax.vmap(module.init, (0, None))(jax.random.split(jax.random.key(0)), X)

    def loss(stacked, x):
        def block(x, variables):
            y, aux = module.apply(variables, x, return_aux=True)
            return x + y, aux.load_balance_loss

        y, balance = jax.lax.scan(block, x, stacked)
        return jnp.square(y).sum() + balance.sum()

    shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    arguments = jax.device_put((stacked, X), shardings) if is_placed else (stacked, X)
    step = jax.value_and_grad(loss, (0, 1))
    with jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext():
        compiled = jax.jit(step, in_shardings=shardings).lower(*arguments).compile()
        actual = compiled(*arguments)
    assert collectives_in(compiled) == {"all-reduce"}
    assert_trees_close(actual, jax.jit(step)(stacked, X))
    assert not caplog.messages


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, None])
def test_route_moves_nothing(axis_type):
    sharding = jax.NamedSharding(make_mesh(axis_type or AxisType.Auto, data=4), jax.P("data"))

    def step(logits):
        weights, pull_back, ids = jax.vjp(lambda a: moe_jax.route(a, 2)[::-1], logits, has_aux=True)
        return ids, weights, pull_back(weights * weights)

    logits = jax.device_put(X, sharding) if axis_type else X
    compiled = jax.jit(step, in_shardings=sharding, out_shardings=sharding).lower(logits).compile()
    assert not collectives_in(compiled)
    assert_trees_close(compiled(logits), step(X))


@slow
@pytest.mark.parametrize("weight_format", ["int4", "int8", "mxfp4"])
def test_vmap_over_tokens_with_packed_experts(weight_format):
    experts = moe_jax.quantize(random_experts(8, 64, 64), weight_format)
    rows = [
        a.reshape(3, 8, -1) for a in (normal(0, (24, 64), jnp.float32), *random_routes(24, 8, 2))
    ]

    def run(parallel):
        layer = functools.partial(moe_jax.apply_experts, backend="xla", parallel=parallel)
        return jax.jit(jax.vmap(layer, (0, 0, 0, None)))(*rows, experts)

    assert_trees_close(run(parallel_over(expert=4)), run(None))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_numpy_arrays_with_an_explicit_mesh_that_only_parallel_has(transform):
    operands = X.reshape(24, 16), *random_routes(24, 8, 2), random_experts(8, 16, 12, dtype="f4")
    operands = jax.tree.map(np.asarray, operands)
    parallel = moe_jax.Parallel(make_mesh(AxisType.Explicit, expert=4), "expert")
    y = transform(functools.partial(moe_jax.apply_experts, parallel=parallel))(*operands)
    assert_trees_close(y, moe_jax.apply_experts(*operands))


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_second_call_outside_jit_compiles_nothing(axis_type, caplog):
    parallel = moe_jax.Parallel(make_mesh(axis_type, expert=2), "expert")
    layer = moe_jax.MoE(*SIZES, parallel=parallel, rngs=nnx.Rngs(0))
    module = moe_jax.linen.MoE(*SIZES, parallel=parallel)
    variables = module.init(jax.random.key(0), X)

    def compilations():
        caplog.clear()
        with jax.log_compiles():
            moe_jax.apply_experts(X, *layer.route(X), layer.experts, parallel=parallel)
            moe_jax.route(layer(X, return_aux=True)[1].router_logits, 2)
            module.apply(variables, X)
        return [message for message in caplog.messages if re.match("Compiling", message)]

    assert compilations()
    assert not compilations()


def test_a_user_can_find_out_the_strategy_and_why(caplog):
    parallel = parallel_over(data=2, expert=4)
    assert "by 'all_gather', because with only 32 tokens" in parallel.explain(64, 8, 2)
    said = parallel.explain(8192, 8, 2)
    assert "by 'all_to_all', because a rank is likely to need 475 of another's 1,024" in said
    operands = np.ones((8192, 16), "f4"), *random_routes(8192, 8, 2), random_experts(8, 16, 12)
    with caplog.at_level(logging.INFO, "moe_jax"):
        jax.eval_shape(lambda: moe_jax.apply_experts(*operands, parallel=parallel))
    assert caplog.messages == [said]


def test_gradients_add_up_in_float32_under_in_shardings_alone():
    ones = nnx.initializers.ones
    settings = {"activation": "identity", "shared_intermediate_size": 1, "kernel_init": ones}
    layer = moe_jax.MoE(1, 1, 2, 2, dtype=jnp.bfloat16, **settings, rngs=nnx.Rngs(0))
    routes = np.int32([[0, -1]] * 2), np.ones((2, 2), np.float32)
    shardings = [jax.NamedSharding(make_mesh(data=2), spec) for spec in (jax.P(), jax.P("data"))]
    step = jax.grad(lambda layer, x: layer(x, routes=routes).astype(jnp.float32).sum())
    gradients = jax.jit(step, in_shardings=shardings)(layer, np.float32([[256], [1]]))
    assert gradients.w_up[0].item() == gradients.shared_w_up[...].item() == 257


def test_vmap_over_a_batch_that_an_explicit_axis_splits_is_refused_by_name():
    with jax.set_mesh(make_mesh(AxisType.Explicit, data=2)):
        logits = jax.device_put(X, jax.P("data"))
        with pytest.raises(ValueError, match="call it without the vmap"):
            jax.vmap(lambda logits: moe_jax.route(logits, 2))(logits)
