"""The modules on a mesh."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax
from moe_jax._base.context import warn_once
from tests.support.data import assert_close, normal
from tests.support.meshes import make_mesh, parallel_over, roles_of

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SIZES = 16, 12, 4, 2
SETTINGS = {
    "use_bias": True,
    "bias_init": nnx.initializers.normal(0.5),
    "use_selection_bias": True,
    "shared_intermediate_size": 6,
}
X, MASK = normal(0, (2, 7, 16), jnp.float32), np.arange(14).reshape(2, 7) % 5 > 0


def outputs_and_gradients(layer, x, mask):
    def loss(layer, x):
        y, aux = layer(x, mask=mask, return_aux=True)
        return jnp.square(x + y).sum() + aux.load_balance_loss + aux.z_loss, (y, aux)

    return nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)


def assert_trees_close(actual, expected):
    for mine, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert mine.shape == wanted.shape
        assert_close(np.ravel(mine), np.ravel(wanted), 1e-5)


@pytest.fixture(scope="module")
def expected():
    with jax.default_device(jax.devices("cpu")[0]):
        return nnx.jit(outputs_and_gradients)(
            moe_jax.MoE(*SIZES, **SETTINGS, rngs=nnx.Rngs(0)), X, MASK
        )


@pytest.mark.parametrize(
    "axis_type", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit]
)
@pytest.mark.parametrize("is_ambient", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.ci_sample("True-*")
def test_everything_equals_one_devices(axis_type, is_ambient, expected, caplog):
    mesh = make_mesh(axis_type, fsdp=2, expert=2, tensor=2)
    parallel = moe_jax.Parallel(None if is_ambient else mesh, **roles_of(mesh))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("fsdp", None, "tensor")))
    with jax.set_mesh(mesh) if is_ambient else contextlib.nullcontext():
        layer = moe_jax.MoE(*SIZES, **SETTINGS, parallel=parallel, rngs=nnx.Rngs(0))
        actual = nnx.jit(outputs_and_gradients)(layer, x, MASK)
    assert layer.w_down[...].sharding.spec == jax.P("expert", "tensor", "fsdp")
    assert_trees_close(actual, expected)
    assert not caplog.messages


@pytest.mark.parametrize("dispatch", ["ragged", pytest.param("ring", marks=pytest.mark.slow)])
@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.ci_sample("False-ragged")
def test_inside_the_users_shard_map(dispatch, check_vma, expected):
    parallel = parallel_over(dispatch, expert=2, tensor=2)
    graph, state = nnx.split(moe_jax.MoE(*SIZES, **SETTINGS, parallel=parallel, rngs=nnx.Rngs(0)))
    specs = nnx.get_partition_spec(state), jax.P("expert"), jax.P("expert")

    @functools.partial(
        jax.shard_map, mesh=parallel.mesh, in_specs=specs, out_specs=jax.P(), check_vma=check_vma
    )
    def loss(state, x, mask):
        y, aux = nnx.merge(graph, state)(x, mask=mask, return_aux=True)
        return jax.lax.psum(jnp.square(x + y).sum(), "expert") + aux.load_balance_loss + aux.z_loss

    d_state, dx = jax.jit(jax.grad(loss, (0, 1)))(state, X, MASK)
    assert_trees_close((nnx.filter_state(d_state, nnx.Param), dx), expected[0])


@pytest.mark.slow
def test_routes_one_token_and_the_dropped_count():
    layer = moe_jax.MoE(*SIZES, parallel=parallel_over("auto", 1.0, expert=4), rngs=nnx.Rngs(0))
    plain = moe_jax.MoE(*SIZES, rngs=nnx.Rngs(0))
    assert_trees_close(layer.route(X, mask=MASK), plain.route(X, mask=MASK))
    assert_close(layer(X[0, 0]), plain(X[0, 0]))
    # Each device has two tokens, and expert 3 has room for one pair.
    routes = np.full((8, 2), 3), np.ones((8, 2), np.float32)
    y, aux = layer(jnp.ones((8, 16)), routes=routes, return_aux=True)
    assert (aux.dropped, aux.tokens_per_expert.tolist()) == (12, [0, 0, 0, 16])
    assert np.asarray(y).any(1).tolist() == [True, False] * 4


@pytest.mark.parametrize("weight_format", [None, "mxfp4"])
def test_no_device_ever_holds_a_whole_parameter(weight_format):
    parallel = parallel_over(expert=4, tensor=2)

    def build():
        return nnx.state(
            moe_jax.MoE(
                128, 128, 512, 2, weight_format=weight_format, parallel=parallel, rngs=nnx.Rngs(0)
            )
        )

    memory = jax.jit(build).lower().compile().memory_analysis()
    whole = sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(build)["w_up"])
    )
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < whole


@pytest.mark.slow
def test_a_checkpoint_restores_onto_another_mesh(tmp_path):
    def build(seed=0, **sizes):
        parallel = parallel_over(**sizes)
        return moe_jax.MoE(
            64, 128, 4, 2, weight_format="nvfp4", parallel=parallel, rngs=nnx.Rngs(seed)
        )

    saved, x = build(1, expert=4), normal(0, (3, 64), jnp.float32)
    mesh = make_mesh(expert=2, tensor=2)
    graph, abstract_state = nnx.get_abstract_model(lambda: build(expert=2, tensor=2), mesh)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(saved))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "layer", abstract_state))
    assert restored.w_up.nvfp4_codes[...].sharding.spec == jax.P("expert", None, "tensor", None)
    assert_close(restored(x), saved(x))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_linen_outside_and_inside_shard_map(axis_type):
    mesh, plain = make_mesh(axis_type, expert=2, tensor=2), moe_jax.linen.MoE(*SIZES)
    module = moe_jax.linen.MoE(*SIZES, parallel=moe_jax.Parallel(mesh, **roles_of(mesh)))
    variables = jax.jit(module.init)(jax.random.key(0), X)
    expected = jax.jit(lambda: plain.apply(plain.init(jax.random.key(0), X), X))()
    specs = nn.get_partition_spec(variables), jax.P("expert")
    assert specs[0]["params"]["w_up"] == jax.P("expert", None, "tensor")
    inside = jax.shard_map(module.apply, mesh=mesh, in_specs=specs, out_specs=specs[1])
    for apply in module.apply, inside:
        x = jax.device_put(X, jax.NamedSharding(mesh, specs[1]))
        assert_close(jax.jit(apply)(variables, x), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_all_state_is_on_the_mesh_and_quantising_keeps_it_there(axis_type, caplog):
    mesh, sizes = make_mesh(axis_type, expert=2, tensor=2), (64, 128, 4, 2)
    settings = {"use_selection_bias": True, "parallel": moe_jax.Parallel(mesh, **roles_of(mesh))}
    small = moe_jax.quantize(moe_jax.MoE(*sizes, **settings, rngs=nnx.Rngs(0)), "int8")
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(small)} == {4}
    assert not caplog.messages
    expected = moe_jax.quantize(moe_jax.MoE(*sizes, rngs=nnx.Rngs(0)), "int8")
    np.testing.assert_array_equal(small.experts.w_down.codes, expected.experts.w_down.codes)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_quantising_stacked_layers_keeps_the_experts_split(axis_type):
    def stack(parallel):
        def build(key):
            return moe_jax.MoE(64, 64, 4, 2, parallel=parallel, rngs=nnx.Rngs(key))

        keys = jax.random.split(jax.random.key(0), 3)
        return nnx.vmap(build, transform_metadata={nnx.PARTITION_NAME: None})(keys)

    with jax.set_mesh(make_mesh(axis_type, expert=2)):
        codes = moe_jax.quantize(
            stack(moe_jax.Parallel(expert_axis="expert")), "int8"
        ).experts.w_up.codes
    assert codes.addressable_shards[0].data.shape[:2] == (3, 2)
    np.testing.assert_array_equal(codes, moe_jax.quantize(stack(None), "int8").experts.w_up.codes)


@pytest.mark.parametrize(
    ("names", "count"), [(("expert", None, None), 0), ((None, "expert", None), 3)]
)
def test_an_initialisers_own_split_gives_way_with_a_warning(caplog, names, count):
    warn_once.cache_clear()
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), names)
    layer = nnx.eval_shape(
        lambda: moe_jax.MoE(
            *SIZES, kernel_init=init, parallel=parallel_over(expert=2), rngs=nnx.Rngs(0)
        )
    )
    assert layer.w_up.get_metadata()["out_sharding"] == ("expert", None, None)
    assert len(caplog.messages) == count
