"""The layer under a mesh gives what one device gives."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax
from moe_jax._base.context import warn_once
from tests.support.compiler import compile_for_h100
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.targets import assume_h100, on

SETTINGS = {"shared_intermediate_size": 8, "use_shared_gate": True, "use_selection_bias": True}
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


def make_mesh(axis_type):
    return jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu"))


def loss(layer, x):
    y, aux = layer(x, mask=x[..., 0] > -1, return_aux=True)
    return ((x + y) ** 2).sum() + aux.load_balance_loss


@on("xla", "reference")
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.slow
def test_sharded_tokens_and_experts(backend, axis_type, caplog):
    warn_once.cache_clear()
    x = normal(0, (2, 5, 8), jnp.float32)
    plain = moe_jax.MoE(8, 6, 4, 2, **SETTINGS, backend=backend, rngs=nnx.Rngs(0))
    expected, expected_gradients = plain(x), nnx.grad(loss)(plain, x)
    with jax.set_mesh(make_mesh(axis_type)):
        metadata = {"w_up": {"out_sharding": ("data", None, None)}}
        layer = moe_jax.MoE(
            8, 6, 4, 2, **SETTINGS, backend=backend, param_metadata=metadata, rngs=nnx.Rngs(0)
        )
        x = jax.device_put(x, jax.P("data"))
        y, gradients = layer(x), nnx.jit(nnx.grad(loss))(layer, x)
        assert jax.typeof(y) == jax.typeof(x)
    assert_close(y, expected)
    for pair in zip(*map(jax.tree.leaves, (gradients, expected_gradients)), strict=True):
        assert_close(*pair, 1e-4)
    # Only Explicit axes show that a weight is split.
    warned = ["gives every device all the weights" in message for message in caplog.messages]
    assert warned == [True] * (axis_type == AxisType.Explicit)


@on("xla", "reference")
@pytest.mark.slow
def test_data_parallel_gradients_inside_shard_map(backend, caplog):
    layer, x = (
        moe_jax.MoE(8, 6, 4, 2, backend=backend, rngs=nnx.Rngs(0)),
        normal(0, (6, 8), jnp.float32),
    )
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    split = jax.shard_map(lambda layer, x: layer(x), mesh=make_mesh(AxisType.Auto), **specs)
    gradients = jax.jit(jax.grad(lambda layer: (split(layer, x) ** 2).sum()))(layer)
    expected = jax.grad(lambda layer: (layer(x) ** 2).sum())(layer)
    jax.tree.map(lambda *pair: assert_close(*pair, 1e-4), gradients, expected)
    assert not caplog.messages


def test_kernel_outputs_are_typed_as_varying():
    layer, x = (
        moe_jax.MoE(64, 64, 4, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)),
        normal(0, (6, 64)),
    )
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    split = jax.shard_map(lambda layer, x: layer(x), mesh=make_mesh(AxisType.Auto), **specs)
    with assume_h100(), pytest.raises(ValueError, match="replication"):
        jax.eval_shape(split, layer, x)


@pytest.mark.compile
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_the_kernels_compile_under_a_mesh(axis_type):
    layer, x = (
        moe_jax.MoE(64, 64, 4, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)),
        normal(0, (6, 64)),
    )
    report = compile_for_h100(lambda layer, x: layer(x), layer, x, axis_type=axis_type)
    assert len(report.kernels) == 5


@pytest.mark.slow
def test_the_reference_under_a_tensor_axis_of_one_device():
    mesh = jax.make_mesh((2, 1), ("data", "tensor"), (jax.sharding.AxisType.Auto,) * 2)
    parallel = moe_jax.Parallel(mesh, data_axis="data", tensor_axis="tensor")
    x, routes = normal(0, (4, 8), jnp.float32), random_routes(4, 2, 2)
    experts = random_experts(2, 8, 8, dtype=jnp.float32)

    def gradient(parallel):
        options = {"backend": "reference", "parallel": parallel}
        return jax.grad(lambda x: moe_jax.apply_experts(x, *routes, experts, **options).sum())(x)

    assert_close(gradient(parallel), gradient(None))
