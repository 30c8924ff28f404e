import contextlib

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from tests.checkpoints.tiny import FAMILIES, QUANTIZED
from tests.support.data import assert_close, normal
from tests.support.meshes import make_mesh, parallel_over, roles_of

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.mark.parametrize(
    ("folder", "sizes", "is_ambient"),
    [
        (FAMILIES / "gpt_oss/original", {"expert": 2, "tensor": 2}, True),
        (QUANTIZED / "modelopt_fp8", {"expert": 3}, False),
        pytest.param(QUANTIZED / "awq", {"expert": 3}, False, marks=pytest.mark.slow),
    ],
    ids=["biases", "static fp8", "int4"],
)
def test_each_device_gets_only_its_shard(folder, sizes, is_ambient):
    mesh, number = make_mesh(**sizes), moe_jax.list_moe_layers(folder)[0]
    parallel = moe_jax.Parallel(None if is_ambient else mesh, **roles_of(mesh))
    whole = moe_jax.load_layer(folder, number, dtype=jnp.float32)
    x = normal(0, (5, whole.hidden_size), jnp.float32)
    with jax.set_mesh(mesh) if is_ambient else contextlib.nullcontext():
        layer = moe_jax.load_layer(folder, number, dtype=jnp.float32, parallel=parallel)
        y = layer(x)
    for array in jax.tree.leaves((layer.experts.w_up, layer.experts.w_down)):
        assert array.addressable_shards[0].data.size * mesh.size == array.size
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(layer)} == {mesh.size}
    assert_close(y, whole(x))


def test_a_mesh_that_would_split_a_block_is_refused():
    with pytest.raises(ValueError, match="into whole blocks of 64"):
        moe_jax.load_layer(QUANTIZED / "mxfp4", 0, parallel=parallel_over(tensor=8))
