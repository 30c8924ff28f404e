"""Quantised weights in the Flax modules."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import moe_jax
from moe_jax import MoE, dequantize, quantize
from tests.stored.cases import variables_of
from tests.support.data import assert_close, normal
from tests.support.formats import every_format_mostly_slow

SIZES = 64, 96, 4, 2
X = np.random.default_rng(0).standard_normal((5, 64), np.float32)


@every_format_mostly_slow
def test_orbax_restores_into_a_layer_that_never_had_full_weights(tmp_path, weight_format):
    layer = quantize(MoE(*SIZES, rngs=nnx.Rngs(1)), weight_format)
    graph, abstract = nnx.split(
        nnx.eval_shape(lambda: MoE(*SIZES, weight_format=weight_format, rngs=nnx.Rngs(0)))
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "layer", abstract))
    np.testing.assert_array_equal(restored(X), layer(X))


def test_one_format_cannot_be_restored_as_another_with_the_same_shapes(tmp_path):
    layer, other = (
        MoE(*SIZES, weight_format="mxfp4", rngs=nnx.Rngs(0)),
        moe_jax.WeightFormat("int4", 32),
    )
    target = nnx.state(nnx.eval_shape(lambda: MoE(*SIZES, weight_format=other, rngs=nnx.Rngs(0))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="int4_codes"):
            checkpointer.restore(tmp_path / "layer", target)
    with pytest.raises(ValueError, match=r"must hold .*int4_codes.* has .*mxfp4_codes"):
        moe_jax.linen.MoE(*SIZES, weight_format=other).apply(variables_of(layer), X)


_LOOK_ALIKES = [
    ("int4", moe_jax.WeightFormat("int4", zero_point=True)),
    ("fp8", moe_jax.WeightFormat("fp8", input_scale=True)),
    ("fp8", "fp8_block"),
    ("mxfp4", "mxfp4_fp8"),
]


@pytest.mark.parametrize(("saved", "wanted"), _LOOK_ALIKES + [pair[::-1] for pair in _LOOK_ALIKES])
def test_flaxs_lenient_restores_refuse_another_format_too(saved, wanted):
    source, layer = (
        nnx.eval_shape(lambda f=f: MoE(*SIZES, weight_format=f, rngs=nnx.Rngs(0)))
        for f in (saved, wanted)
    )
    with pytest.raises(ValueError, match="_codes"):
        serialization.from_state_dict(variables_of(layer), variables_of(source))
    with pytest.raises(ValueError, match="_codes"):
        nnx.replace_by_pure_dict(nnx.state(layer), nnx.to_pure_dict(nnx.state(source)))
    with pytest.raises(ValueError, match=r"of another format|'zero_points'|'input_scale'"):
        nnx.update(layer, nnx.state(source))
        layer(X)


def test_a_quantised_weight_is_read_as_a_parameter_is():
    layer = MoE(*SIZES, weight_format="int8", rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(dequantize(layer.w_up[...]), dequantize(layer).w_up[...])
    with pytest.raises(TypeError, match="taken whole"):
        layer.w_up[0]


def test_flaxs_bridge_uses_linens_collections():
    settings = {"weight_format": "int8", "use_selection_bias": True}
    bridged, own = (
        nnx.bridge.to_linen(MoE, *SIZES, **settings),
        moe_jax.linen.MoE(*SIZES, **settings),
    )
    variables = jax.eval_shape(bridged.init, jax.random.key(0), X)
    assert variables.keys() == jax.eval_shape(own.init, jax.random.key(0), X).keys()


@pytest.mark.parametrize(
    ("weights", "weight_format", "message"),
    [
        (moe_jax.linen.MoE(*SIZES), "int8", "an NNX moe_jax.MoE, but got a Linen MoE"),
        ({"params": {}}, "int8", "Quantise each layer"),
        (X, moe_jax.WeightFormat("fp8", input_scale=True), "need calibration"),
    ],
    ids=["linen", "variables", "static scales"],
)
def test_what_cannot_be_quantised(weights, weight_format, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(weights, weight_format)


def test_stored_names():
    state = nnx.to_pure_dict(
        nnx.state(MoE(*SIZES, weight_format="nvfp4", rngs=nnx.Rngs(0)), moe_jax.Frozen)
    )
    assert set(state) == {"w_gate", "w_up", "w_down"}
    assert {name: (array.dtype.name, array.shape) for name, array in state["w_up"].items()} == {
        "nvfp4_codes": ("uint32", (4, 1, 96, 8)),
        "scales": ("float8_e4m3fn", (4, 4, 96)),
        "global_scale": ("float32", (4,)),
    }


def test_quantising_copies_the_layer_and_dequantising_keeps_its_result():
    layer = MoE(*SIZES, use_bias=True, shared_intermediate_size=8, rngs=nnx.Rngs(0))
    before, small = layer(X), quantize(layer, "int8")
    assert small.w_router is not layer.w_router
    np.testing.assert_array_equal(layer(X), before)
    assert_close(small(X), before, 2e-2)
    assert_close(dequantize(small)(X), small(X))
    assert isinstance(dequantize(small).w_up, nnx.Param)


def test_building_quantised_is_building_then_quantising():
    built, converted = (
        MoE(*SIZES, weight_format="mxfp4", rngs=nnx.Rngs(0)),
        quantize(MoE(*SIZES, rngs=nnx.Rngs(0)), "mxfp4"),
    )
    jax.tree.map(np.testing.assert_array_equal, built, converted)


def test_the_rest_of_the_layer_still_trains():
    layer = MoE(*SIZES, use_bias=True, weight_format="int4", dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    gradients = nnx.jit(nnx.grad(lambda layer: (layer(X).astype(jnp.float32) ** 2).sum()))(layer)
    assert set(gradients) == {"w_router", "b_gate", "b_up", "b_down"}
    assert all(g.any() and jnp.isfinite(g).all() for g in jax.tree.leaves(gradients))


@pytest.mark.slow
def test_scan_over_stacked_layers():
    keys = jax.random.split(jax.random.key(0), 2)
    stack = nnx.vmap(lambda key: MoE(*SIZES, weight_format="nvfp4", rngs=nnx.Rngs(key)))(keys)
    y = nnx.scan(lambda layer: layer(X), in_axes=0, out_axes=0)(stack)
    assert_close(y[1], jax.tree.map(lambda array: array[1], stack)(X))


def test_changing_only_the_setting_is_refused():
    layer = MoE(*SIZES, rngs=nnx.Rngs(0))
    layer.weight_format = "int8"
    with pytest.raises(ValueError, match=r"moe_jax\.quantize"):
        layer(X)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.slow
def test_each_array_gets_its_own_sharding(axis_type):
    metadata = {"w_down": {"out_sharding": (None, "model", None)}}
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu"))):
        layer = MoE(64, 128, 4, 2, param_metadata=metadata, rngs=nnx.Rngs(0))
        grouped = MoE(
            64, 128, 4, 2, param_metadata=metadata, weight_format="mxfp4", rngs=nnx.Rngs(0)
        )
        per_channel = quantize(layer, "int8")
        back = dequantize(per_channel)
    assert grouped.w_down.mxfp4_codes[...].sharding.spec == jax.P(None, "model", None, None)
    assert grouped.w_down.scales[...].sharding.spec == jax.P(None, "model", None)
    assert per_channel.w_down.int8_codes[...].sharding.spec == jax.P(None, "model", None, None)
    assert per_channel.w_down.scales[...].is_fully_replicated
    assert back.w_down[...].sharding.spec == jax.P(None, "model", None)


@pytest.mark.slow
def test_linen_holds_the_same_arrays():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), ("expert", None, "mlp"))
    module = moe_jax.linen.MoE(*SIZES, weight_format="nvfp4", kernel_init=init)
    variables = module.init(jax.random.key(0), normal(0, (1, 64)))
    assert nn.get_partition_spec(variables)["quantized"]["w_up"] == {
        "nvfp4_codes": jax.P("expert", None, "mlp", None),
        "scales": jax.P("expert", None, "mlp"),
        "global_scale": jax.P("expert"),
    }
    layer, arrays = MoE(*SIZES, weight_format="nvfp4", rngs=nnx.Rngs(0)), nn.unbox(variables)
    nnx.update(layer, arrays["params"] | arrays["quantized"])
    np.testing.assert_array_equal(module.apply(variables, X), layer(X))
