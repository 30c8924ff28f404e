"""A quantised layer takes new weights only if it will compute with them rightly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, WeightFormat, quantize
from tests.support.data import assert_close, normal
from tests.support.meshes import parallel_over
from tests.support.targets import slowly_interpreted

X, W = normal(0, (4, 64), jnp.float32), normal(1, (2, 64, 64), jnp.float32)


def build(weight_format, **settings):
    return MoE(64, 64, 2, 2, weight_format=weight_format, rngs=nnx.Rngs(0), **settings)


@pytest.mark.parametrize("names", [("mxfp4", "mxfp4_fp8"), ("mxfp4_fp8", "mxfp4")])
def test_merging_the_state_of_a_twin_format_raises(names):
    graph, state = nnx.graphdef(build(names[0])), nnx.state(build(names[1]))
    with pytest.raises(ValueError, match=f"was given {names[1]}_codes"):
        nnx.merge(graph, state)(X)


def test_the_bridge_to_linen_stores_plain_codes():
    module = nnx.bridge.to_linen(MoE, 64, 64, 2, 2, weight_format="mxfp4")
    variables = jax.eval_shape(module.init, jax.random.key(0), X)
    assert variables["quantized"]["w_up"]["mxfp4_codes"].dtype == jnp.uint32


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_weight_is_replaced_in_place(is_sharded):
    layer = build("int8", parallel=parallel_over(expert=2) if is_sharded else None)
    before, new = nnx.state(nnx.clone(layer), moe_jax.Frozen), quantize(W, "int8")
    layer.w_up[...] = new
    after = nnx.state(layer, moe_jax.Frozen)
    np.testing.assert_array_equal(after["w_up"]["int8_codes"][...], new.codes)
    for old, now in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        assert now.sharding == old.sharding


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: W, "takes a QuantizedArray in .*int8.* but got a value of type"),
        (lambda: quantize(W, "int4"), "but got WeightFormat.name='int4'"),
        (lambda: quantize(W[:1], "int8"), r"\(2, 64, 64\), but got \(1, 64, 64\)"),
    ],
)
def test_another_format_or_shape_is_refused_and_changes_nothing(value, message):
    layer = build("int8")
    before = layer.w_up[...]
    with pytest.raises(ValueError, match=message):
        layer.w_up[...] = value()
    jax.tree.map(np.testing.assert_array_equal, layer.w_up[...], before)


@pytest.mark.parametrize("weight_format", [None, "int8"])
def test_assigning_an_array_over_a_variable_is_refused(weight_format):
    layer = build(weight_format)
    with pytest.raises(TypeError, match=r"Write layer\.w_up\[\.\.\.\] = value"):
        layer.w_up = layer.w_up[...]


DECODED_INTO_16_BITS = ["mxfp4", "mxfp4_fp8", "int4", WeightFormat("int4", 32, zero_point=True)]


@pytest.mark.parametrize("weight_format", DECODED_INTO_16_BITS, ids=str)
@pytest.mark.parametrize("power", [-50, -20, 17, 36])
def test_weights_that_the_kernels_cannot_decode_are_refused(weight_format, power):
    w = np.full((2, 64, 64), 2.0**power, np.float32)
    with pytest.raises(ValueError, match="Rescale the weights"):
        quantize(w, weight_format)
    with pytest.raises(Exception, match="Rescale the weights"):  # JAX wraps it.
        jax.block_until_ready(jax.jit(lambda w: quantize(w, weight_format))(w))


@slowly_interpreted
@pytest.mark.parametrize(
    ("weight_format", "power"),
    [("mxfp4", 15), ("mxfp4", -13), ("int4", 15), ("int4", -13), ("nvfp4", 20), ("int8", -25)],
)
def test_those_that_are_taken_are_right_with_float16_tokens(backend, weight_format, power):
    rhs = quantize(np.eye(64, dtype=np.float32)[None] * 2.0**power, weight_format)
    lhs = np.full((2, 64), 2.0 ** (-power // 2), np.float16)
    y = moe_jax.grouped_matmul(lhs, rhs, np.array([2]), backend=backend)
    assert_close(y, np.full((2, 64), 2.0 ** (power + -power // 2)))
