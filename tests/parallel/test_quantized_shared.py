"""A shared expert in a weight format, on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.nn.initializers import normal as normal_init

import moe_jax
from tests.checkpoints.tiny import QUANTIZED, assert_same_layers
from tests.support.data import assert_close, normal
from tests.support.meshes import parallel_over

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def make_layer(width, **settings):
    settings |= {"shared_intermediate_size": width, "activation": "relu2", "use_bias": True}
    settings |= {"kernel_init": normal_init(0.1), "bias_init": normal_init(0.5)}
    return nnx.jit(lambda: moe_jax.MoE(128, 128, 2, 2, **settings, rngs=nnx.Rngs(0)))()


@nnx.jit
def output_and_gradient(layer, x):
    y, pull_back = jax.vjp(layer, x)
    return y, *pull_back(x)


@pytest.mark.slow
def test_split_it_gives_one_devices_output_and_gradient():
    x, whole = normal(0, (6, 128), jnp.float32), make_layer(128, shared_weight_format="nvfp4")
    split = make_layer(128, shared_weight_format="nvfp4", parallel=parallel_over(fsdp=2, tensor=2))
    assert split.shared_w_down[...].scales.sharding.spec == jax.P("tensor", "fsdp")
    jax.tree.map(assert_close, output_and_gradient(split, x), output_and_gradient(whole, x))


@pytest.mark.slow
def test_it_stays_whole_where_the_tensor_axis_would_cut_its_blocks():
    def specs(layer):
        arrays = jax.tree.leaves((layer.shared_w_down, layer.shared_b_up))
        return {jax.P(*array.sharding.spec[:1]) for array in arrays}

    x, floats = normal(0, (6, 128), jnp.float32), make_layer(64, parallel=parallel_over(tensor=2))
    small = moe_jax.quantize(floats, "mxfp4", shared=True)
    back = moe_jax.dequantize(small)
    assert specs(floats) == specs(back) == {jax.P("tensor")}
    assert specs(small) <= {jax.P(), jax.P(None)}
    assert_close(*(nnx.jit(moe_jax.MoE.__call__)(layer, x) for layer in (small, back)))


def test_fsdp_must_not_cut_its_blocks():
    settings = {"shared_weight_format": "fp8_block", "parallel": parallel_over(fsdp=2)}
    with pytest.raises(
        ValueError, match=r"shared expert.*hidden size, 128, into whole blocks of 128"
    ):
        make_layer(128, **settings)


def test_each_device_loads_only_its_shard():
    whole = moe_jax.load_layer(QUANTIZED / "fp8_block", 0)
    layer = moe_jax.load_layer(QUANTIZED / "fp8_block", 0, parallel=parallel_over(fsdp=2))
    assert_same_layers(layer, whole)
    for array in jax.tree.leaves((layer.shared_w_up[...], layer.shared_w_down[...])):
        assert 2 * np.size(array.addressable_shards[0].data) == array.size
