"""What a tensor axis must not change."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.meshes import make_mesh, parallel_over

pytestmark = pytest.mark.usefixtures("on_the_cpu")
slow = pytest.mark.slow


def cancelling():
    """For x = (1, 0, ...), one half of I adds up to 257 and the other to -256, in both passes."""
    w_up, w_down = np.zeros((2, 64, 128)), np.zeros((2, 128, 64))
    w_up[:, 0, [0, 1, 64]], w_down[:, [0, 1, 64], 0] = 1, [256, 1, -256]
    return moe_jax.Experts(None, *(jnp.asarray(w, jnp.bfloat16) for w in (w_up, w_down)))


ONE_HOT = jnp.zeros((2, 64), jnp.bfloat16).at[:, 0].set(1)


def assert_is_the_identity(layer):
    y, dx = jax.jit(lambda x: ((both := jax.vjp(layer, x))[0], *both[1](x)))(ONE_HOT)
    np.testing.assert_array_equal(np.float32([y, dx]), np.float32([ONE_HOT] * 2))


@pytest.mark.parametrize(
    ("dispatch", "sizes"),
    [
        ("auto", {"tensor": 2}),
        *(
            pytest.param(name, {"expert": 2, "tensor": 2}, marks=slow)
            for name in ("all_gather", "all_to_all", "ragged", "ring")
        ),
    ],
)
def test_partial_sums_are_not_rounded(dispatch, sizes):
    options = {"activation": "identity", "parallel": parallel_over(dispatch, **sizes)}
    ids = np.int32([[1], [0]])
    assert_is_the_identity(lambda x: moe_jax.apply_experts(x, ids, None, cancelling(), **options))


@slow
def test_nor_are_they_inside_a_pipeline_stage():
    options = {"activation": "identity", "parallel": moe_jax.Parallel(tensor_axis="tensor")}

    def stage(x):
        return moe_jax.apply_experts(x, np.int32([0]), None, cancelling(), **options)

    with jax.set_mesh(make_mesh(stage=2, tensor=2)):
        assert_is_the_identity(jax.vmap(stage, spmd_axis_name="stage"))


@slow
def test_nor_are_the_shared_experts():
    layer = moe_jax.MoE(
        *(64, 2, 2, 2),
        activation="identity",
        shared_intermediate_size=128,
        kernel_init=nnx.initializers.zeros,
        param_dtype=jnp.bfloat16,
        parallel=parallel_over(tensor=2),
        rngs=nnx.Rngs(0),
    )
    layer.shared_w_up[...], layer.shared_w_down[...] = cancelling().w_up[0], cancelling().w_down[0]
    assert_is_the_identity(layer)


@pytest.mark.parametrize(
    ("width", "spec"),
    [(6, jax.P("fsdp", "tensor")), (7, jax.P("fsdp", None))],
)
@slow
def test_the_shared_expert_is_split_where_the_mesh_divides_it(width, spec):
    def build(**settings):
        return moe_jax.MoE(8, 4, 2, 2, shared_intermediate_size=width, **settings, rngs=nnx.Rngs(0))

    layer, x = build(parallel=parallel_over(fsdp=2, tensor=2)), normal(0, (4, 8), jnp.float32)
    assert layer.shared_w_up[...].sharding.spec == spec
    assert layer.shared_w_down[...].sharding.spec == jax.P(*spec[::-1])
    assert_close(layer(x), build()(x), 1e-5)


@slow
@pytest.mark.parametrize("weight_format", ["fp8_block", "int4"])
@pytest.mark.parametrize("sizes", [{"tensor": 2}, {"expert": 2, "tensor": 2}], ids=str)
@pytest.mark.ci_sample("*'expert'*")
def test_three_blocks_on_two_devices(weight_format, sizes):
    def results(layer, x):
        y, pull_back = jax.vjp(layer, x)
        return jnp.stack([y, *pull_back(x)]).reshape(-1, 128)

    def build(**settings):
        init = nnx.initializers.normal(0.5)
        return moe_jax.MoE(
            128, 384, 4, 2, use_bias=True, bias_init=init, **settings, rngs=nnx.Rngs(0)
        )

    parallel, x = parallel_over("all_to_all", **sizes), normal(0, (12, 128), jnp.float32)
    alone = build(weight_format=weight_format)
    made_so = build(weight_format=weight_format, parallel=parallel)
    converted = moe_jax.quantize(build(parallel=parallel), weight_format)
    for layer in made_so, converted:
        codes = layer.experts.w_down.codes
        assert codes.addressable_shards[0].data.size * parallel.mesh.size == codes.size
        nnx.update(alone, jax.device_get(nnx.to_pure_dict(nnx.state(layer))))
        assert_close(jax.jit(results)(layer, x), jax.jit(results)(alone, x), 1e-5)
    assert nnx.get_partition_spec(nnx.state(made_so)) == nnx.get_partition_spec(
        nnx.state(converted)
    )

    experts, routes = (
        moe_jax.quantize(random_experts(4, 128, 384), weight_format),
        random_routes(12, 4, 2),
    )
    apply = functools.partial(moe_jax.apply_experts, x, *routes, experts)
    assert_close(apply(parallel=parallel), apply(), 1e-5)
