"""Adapters in the layer: adding, training, merging and storing them."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, add_lora, merge_lora
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.targets import assume_h100
from tests.support.trained import as_if_trained

X = normal(0, (5, 32), jnp.float32)
SIZES, SHARED = (32, 16, 4, 2), {"shared_intermediate_size": 8}
LORA = {"lora_rank": 2, "lora_alpha": 6, "lora_targets": "all"}
call = nnx.jit(lambda layer, x=X: layer(x))


def new_layer(**settings):
    return nnx.jit(lambda: MoE(*SIZES, **settings, rngs=nnx.Rngs(0)))()


def arrays_of(layer, kind=nnx.LoRAParam):
    return nnx.to_pure_dict(nnx.state(layer, kind))


@pytest.fixture(scope="module")
def base():
    return new_layer(**SHARED)


@pytest.fixture(scope="module")
def tuned(base):
    return as_if_trained(add_lora(base, 2, 6, targets="all", rngs=nnx.Rngs(1)))


def test_new_adapters_change_nothing(base):
    fresh = add_lora(base, 2, 6, targets="all", rngs=nnx.Rngs(1))
    assert_close(call(fresh), call(base))
    assert not arrays_of(base)
    assert 0.9 * 32**-0.5 < jnp.abs(fresh.lora_a_up[...]).max() <= 32**-0.5
    assert not np.array_equal(fresh.lora_a_up[...], fresh.lora_a_gate[...])
    assert not np.array_equal(fresh.lora_a_up[0], fresh.lora_a_up[1])
    assert fresh.w_up[...].unsafe_buffer_pointer() != base.w_up[...].unsafe_buffer_pointer()


def test_a_matrix_stands_for_its_sum_with_the_adapter(base, tuned):
    by_hand = nnx.clone(base)
    for matrix in "w_gate", "w_up", "w_down", "shared_w_gate", "shared_w_up", "shared_w_down":
        a, b = (getattr(tuned, matrix.replace("w_", f"lora_{part}_"))[...] for part in "ab")
        getattr(by_hand, matrix)[...] += 3 * a @ b
    merged = merge_lora(tuned)
    assert nnx.graphdef(merged) == nnx.graphdef(base)
    jax.tree.map(assert_close, nnx.state(merged), nnx.state(by_hand))
    assert_close(merge_lora(tuned.experts).w_down, by_hand.w_down[...])
    assert_close(call(tuned), call(by_hand))


def test_adapters_take_no_other_parameters_keys(base):
    @nnx.jit
    def build():
        rngs, plain_rngs = nnx.Rngs(0), nnx.Rngs(0)
        MoE(*SIZES, **SHARED, rngs=plain_rngs)
        return MoE(*SIZES, **SHARED, **LORA, rngs=rngs), rngs.params() == plain_rngs.params()

    layer, leaves_the_same_key = build()
    assert leaves_the_same_key
    jax.tree.map(
        np.testing.assert_array_equal,
        arrays_of(layer, nnx.Not(nnx.LoRAParam)),
        arrays_of(base, ...),
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"lora_a_gate", "lora_a_up", "lora_a_down"}),
        ({"activation": "gelu"}, {"lora_a_up", "lora_a_down"}),
        ({"lora_targets": ("shared_w_up", "w_down")}, {"shared_lora_a_up", "lora_a_down"}),
    ],
)
def test_targets_choose_the_matrices(settings, expected):
    layer = nnx.eval_shape(lambda: MoE(*SIZES, **SHARED, lora_rank=2, **settings, rngs=nnx.Rngs(0)))
    assert set(arrays_of(layer)) == expected | {name.replace("_a_", "_b_") for name in expected}


@pytest.mark.slow
def test_float32_adapters_train_over_a_narrow_base():
    layer = new_layer(param_dtype=jnp.bfloat16, lora_rank=4)
    x, frozen = X.astype(jnp.bfloat16), arrays_of(layer, nnx.Not(nnx.LoRAParam))
    optimizer = nnx.Optimizer(layer, optax.adam(2e-2), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(layer, optimizer):
        loss = nnx.remat(lambda layer: ((layer(x) - X) ** 2).mean())
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(layer)
        optimizer.update(layer, gradients)
        return value

    losses = [step(layer, optimizer) for _ in range(30)]
    assert losses[-1] < losses[0] / 4
    assert (jax.eval_shape(layer, x).dtype, layer.lora_b_up.dtype) == (jnp.bfloat16, jnp.float32)
    jax.tree.map(np.testing.assert_array_equal, arrays_of(layer, nnx.Not(nnx.LoRAParam)), frozen)


@pytest.mark.parametrize("weight_format", [None, "mxfp4"])
def test_float32_adapters_keep_a_narrow_layer_on_the_kernels(weight_format):
    settings = {"param_dtype": jnp.bfloat16, "weight_format": weight_format, "backend": "hopper"}
    layer = nnx.eval_shape(lambda: MoE(128, 128, 4, 2, **settings, lora_rank=4, rngs=nnx.Rngs(0)))
    with assume_h100():
        y = jax.eval_shape(lambda layer, x: layer(x), layer, normal(0, (5, 128)))
    assert y.dtype == jnp.bfloat16


@pytest.mark.parametrize("setting", ["weight_format", "compute_format"])
def test_merging_into_a_format_gives_floats_that_keep_the_adapter(tuned, setting):
    small = moe_jax.quantize(tuned, "mxfp4")
    for each in small, moe_jax.dequantize(small):
        jax.tree.map(np.testing.assert_array_equal, arrays_of(each), arrays_of(tuned))
    trained_in_it = nnx.clone(tuned)
    trained_in_it.compute_format = "mxfp4"
    merged = merge_lora(small if setting == "weight_format" else trained_in_it)
    assert (merged.weight_format, merged.compute_format) == (None, None)
    assert_close(call(merged), call(small))


def test_merging_into_16_bits_warns_if_that_loses_the_adapter():
    a, b = normal(1, (4, 64, 2), jnp.float32), normal(2, (4, 2, 64), jnp.float32)
    large = dataclasses.replace(random_experts(4), lora_a_up=a, lora_b_up=b)
    assert merge_lora(large).w_up.dtype == jnp.bfloat16
    small = dataclasses.replace(large, lora_b_up=1e-4 * b)
    for merge in merge_lora, jax.jit(merge_lora):
        with pytest.warns(UserWarning, match=r"merged w_up to bfloat16 makes an error of \d\d%"):
            jax.block_until_ready(merge(small))
            jax.effects_barrier()
    exact = merge_lora(small, dtype=jnp.float32)
    assert exact.w_down.dtype == jnp.float32
    assert_close(exact.w_up - small.w_up, 1e-4 * a @ b, 1e-3)


def test_linen_holds_them_in_a_collection_of_their_own(tuned):
    module = moe_jax.linen.MoE(*SIZES, **SHARED, **LORA)
    variables = {
        "params": arrays_of(tuned, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))),
        "lora": arrays_of(tuned),
    }
    fresh = jax.eval_shape(module.init, jax.random.key(0), X)
    assert jax.tree.map(jnp.shape, fresh) == jax.tree.map(jnp.shape, variables)
    assert_close(jax.jit(module.apply)(variables, X), call(tuned))

    bridged = nnx.eval_shape(lambda: nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(X))
    assert arrays_of(bridged).keys() == variables["lora"].keys()
    wrapped = nnx.bridge.to_linen(MoE, *SIZES, **SHARED, **LORA)
    assert jax.eval_shape(wrapped.init, jax.random.key(0), X)["lora"].keys() == fresh["lora"].keys()


@pytest.mark.parametrize("weight_format", [None, "int8"])
def test_adapters_take_their_matrices_axis_names(weight_format):
    names, settings = ("e", "h", "i"), {"lora_rank": 2, "weight_format": weight_format}
    expected = {"lora_a_up": ("e", "h", None), "lora_b_down": ("e", None, "h")}
    init = nn.with_partitioning(nn.initializers.lecun_normal(), names)
    module = moe_jax.linen.MoE(*SIZES, kernel_init=init, **settings)
    boxes = jax.eval_shape(lambda: module.init(jax.random.key(0), X, method="route"))["lora"]
    assert {name: boxes[name].names for name in expected} == expected
    init = nnx.with_partitioning(nn.initializers.lecun_normal(), names)
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:2], (2, 1, 1)), names)):
        layer = nnx.eval_shape(lambda: MoE(*SIZES, kernel_init=init, **settings, rngs=nnx.Rngs(0)))
    assert {name: getattr(layer, name).out_sharding for name in expected} == expected


def test_orbax_restores_adapters_into_a_layer_built_with_the_settings(tuned, tmp_path):
    abstract = nnx.eval_shape(lambda: MoE(*SIZES, **SHARED, **LORA, rngs=nnx.Rngs(0)))
    graph, adapters, _ = nnx.split(abstract, nnx.LoRAParam, ...)
    assert graph == nnx.graphdef(tuned)
    saved, rest = nnx.state(tuned, nnx.LoRAParam, ...)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "lora", saved)
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "lora", adapters), rest)
    np.testing.assert_array_equal(call(restored), call(tuned))


@pytest.mark.slow
def test_a_stack_of_layers_is_adapted_scanned_and_merged():
    stack = nnx.jit(nnx.vmap(lambda key: MoE(*SIZES, rngs=nnx.Rngs(key))))(
        jax.random.split(jax.random.key(0), 3)
    )
    tuned = as_if_trained(add_lora(stack, 2, rngs=nnx.Rngs(1)))
    assert tuned.lora_a_up.shape == (3, 4, 32, 2)
    assert not np.array_equal(tuned.lora_a_up[0], tuned.lora_a_up[1])
    run = nnx.jit(
        nnx.scan(lambda x, layer: x + layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    )
    assert_close(run(X, tuned), run(X, merge_lora(tuned)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": -1}, "lora_rank must"),
        ({"lora_alpha": 4}, "but lora_rank is 0"),
        ({"lora_rank": 2, "lora_alpha": 0}, "lora_alpha must"),
        ({"lora_rank": 2, "lora_targets": "w_up"}, "or a tuple of names"),
        ({"lora_rank": 2, "lora_targets": ()}, "or a tuple of names"),
        ({"lora_rank": 2, "lora_targets": ("shared_w_up",)}, "Each of lora_targets"),
        ({"weight_format": "fp8", "compute_format": "fp8"}, "Set only one"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        moe_jax.linen.MoE(*SIZES, **settings)


def test_adapters_are_neither_replaced_nor_dropped_silently(base, tuned, tmp_path):
    with pytest.raises(ValueError, match="has adapters already"):
        add_lora(tuned, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="no adapters to merge"):
        merge_lora(base)
    with pytest.raises(TypeError, match="in Linen, set lora_rank"):
        add_lora(moe_jax.linen.MoE(*SIZES), 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layers\[0\] has adapters"):
        moe_jax.save_layers(tmp_path / "out", {0: tuned}, like=tmp_path)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a_up": (4, 64, 2)}, "lora_a_up is set, but experts.lora_b_up is None"),
        ({"b_down": (4, 2, 64)}, "lora_b_down is set, but experts.lora_a_down is None"),
        ({"a_gate": (4, 64, 2), "b_gate": (4, 2, 64)}, "but experts.w_gate is None"),
        ({"a_up": (64, 2), "b_up": (2, 64)}, r"lora_a_up must have shape \[E, H, R\]"),
        ({"a_up": (4, 64, 0), "b_up": (4, 0, 64)}, "R, the rank"),
        ({"a_up": (4, 64, 2), "b_up": (4, 3, 64)}, r"lora_b_up must have shape \[E, R, I\]"),
    ],
)
def test_bad_adapters_in_experts_are_refused(shapes, message):
    adapters = {f"lora_{name}": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    experts = dataclasses.replace(random_experts(4, gated=False), **adapters)
    with pytest.raises(ValueError, match=message):
        moe_jax.apply_experts(normal(0, (3, 64)), *random_routes(3, 4, 2), experts, "gelu")
