"""Adapters, wide parameters, compute formats and batch invariance under `Parallel`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import moe_jax
from moe_jax import MoE, add_lora, merge_lora
from moe_jax._backends.base import Recipe
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.meshes import make_mesh, parallel_over, roles_of
from tests.support.trained import as_if_trained

pytestmark = pytest.mark.usefixtures("on_the_cpu")
call = nnx.jit(lambda layer, x: layer(x))


def new_layer(*sizes, **settings):
    return nnx.jit(lambda: MoE(*sizes, **settings, rngs=nnx.Rngs(0)))()


def gradients_of(layer, x, kind=nnx.Param):
    gradient = nnx.grad(lambda layer: (layer(x) * x).sum(), argnums=nnx.DiffState(0, kind))
    return nnx.to_pure_dict(nnx.jit(gradient)(layer))


@pytest.mark.slow
def test_adapters_are_split_trained_and_merged_like_one_devices():
    mesh = make_mesh(AxisType.Explicit, fsdp=2, expert=2, tensor=2)
    x, settings = np.asarray(normal(0, (8, 16), jnp.float32)), {"shared_intermediate_size": 4}
    split, whole = (
        as_if_trained(add_lora(base, 2, 3, targets="all", rngs=nnx.Rngs(1)))
        for parallel in (moe_jax.Parallel(mesh, **roles_of(mesh)), None)
        for base in [new_layer(16, 8, 4, 2, **settings, parallel=parallel)]
    )
    shards = {name: a[...].addressable_shards[0].data.shape for name, a in nnx.state(split).items()}
    assert (shards["lora_a_up"], shards["lora_b_up"]) == ((2, 16, 2), (2, 2, 4))
    assert (shards["lora_a_down"], shards["shared_lora_a_down"]) == ((2, 4, 2), (2, 2))
    jax.tree.map(assert_close, *(gradients_of(each, x, nnx.LoRAParam) for each in (split, whole)))
    merged = merge_lora(split)
    assert merged.w_down[...].sharding.is_equivalent_to(split.w_down[...].sharding, 3)
    assert_close(merged.w_down[...], merge_lora(whole).w_down[...])


@pytest.mark.slow
def test_rows_travel_unrounded_to_adapters():
    a, b = normal(1, (2, 128, 2), jnp.float32), normal(2, (2, 2, 128), jnp.float32, 0.1)
    small = moe_jax.quantize(random_experts(2, 128, 128, gated=False), "fp8_block")
    experts = dataclasses.replace(small, lora_a_up=a, lora_b_up=b)
    inputs = normal(0, (4, 128), jnp.float32), *random_routes(4, 2, 2), experts, "relu"
    expected = moe_jax.apply_experts(*inputs)
    assert_close(moe_jax.apply_experts(*inputs, parallel=parallel_over(expert=2)), expected)


def test_the_back_end_casts_wide_parameters_though_fsdp_gathers_narrow_ones(monkeypatch):
    seen, prepared = set(), Recipe.prepared

    def spy(recipe, experts):
        seen.add((experts.w_up.dtype.name, recipe.dtype))
        return prepared(recipe, experts)

    monkeypatch.setattr(Recipe, "prepared", spy)
    parallel, x = parallel_over("all_to_all", fsdp=2, expert=2), np.ones((4, 14), np.float32)
    layer = nnx.eval_shape(
        lambda: MoE(14, 6, 2, 2, dtype=jnp.bfloat16, parallel=parallel, rngs=nnx.Rngs(0))
    )
    graph, state = nnx.split(layer)
    text = jax.jit(jax.grad(lambda s: nnx.merge(graph, s)(x).sum())).lower(state).as_text()
    assert seen == {("float32", jnp.bfloat16)}
    gathers = [line for line in text.splitlines() if "stablehlo.all_gather" in line]
    assert [line.endswith("xbf16>") for line in gathers] == [True] * 3


@pytest.mark.slow
def test_wide_parameters_get_their_gradients_over_several_rounds(small_rounds):
    x, parallels = (
        np.asarray(normal(0, (64, 16))),
        (parallel_over("all_to_all", fsdp=2, expert=4), None),
    )
    layers = (
        new_layer(16, 8, 8, 2, activation="gelu", dtype=jnp.bfloat16, parallel=each)
        for each in parallels
    )
    split, whole = (gradients_of(layer, x) for layer in layers)
    assert split["w_down"].dtype == jnp.float32
    assert_close(np.ravel(split["w_down"]), np.ravel(whole["w_down"]), 5e-3)


@pytest.mark.parametrize("name", ["fp8_block", "nvfp4"])
@pytest.mark.slow
def test_a_compute_format_gives_the_outputs_of_the_quantised_layer(name):
    """nvfp4 has a scale for a whole matrix, so the tensor axis must deal out whole experts."""
    parallel = parallel_over("all_to_all", fsdp=2, expert=2, tensor=2)
    layer = new_layer(256, 256, 4, 2, activation="gelu", compute_format=name, parallel=parallel)
    assert layer.w_up[...].addressable_shards[0].data.shape[0] == (1 if name == "nvfp4" else 2)
    small, x = moe_jax.quantize(layer, name), np.asarray(normal(0, (8, 256), jnp.float32))
    assert small.compute_format is None
    assert small.w_up[...].codes.addressable_shards[0].data.shape[0] == 2
    assert_close(call(layer, x), call(small, x), 1e-6)


def test_rows_travel_as_fp8_to_a_compute_format():
    def run(x, experts):
        options = {"parallel": parallel_over("all_to_all", expert=2), "compute_format": "fp8_block"}
        return moe_jax.apply_experts(x, *random_routes(4, 2, 1), experts, **options)

    text = jax.jit(run).lower(normal(0, (4, 128)), random_experts(2, 128, 128)).as_text()
    assert any("all_to_all" in line and "x128xui8>" in line for line in text.splitlines())


@pytest.mark.parametrize("dispatch", ["auto", "direct"])
@pytest.mark.slow
def test_a_tokens_bits_depend_on_neither_its_rank_nor_its_round(dispatch, small_rounds):
    sizes = {"expert": 2, "tensor": 4} if dispatch == "direct" else {"expert": 4}
    options = {"parallel": parallel_over(dispatch, **sizes), "batch_invariant": True}
    experts = random_experts(8, 16, 12, dtype=jnp.float32, gated=False)
    rows, order = (normal(0, (48, 16), jnp.float32), *random_routes(48, 8, 4)), np.arange(48)[::-1]
    run = jax.jit(lambda *rows: moe_jax.apply_experts(*rows, experts, "relu", **options))
    y = np.asarray(run(*rows))
    assert_close(y, moe_jax.apply_experts(*rows, experts, "relu", backend="reference"))
    for chosen in order, order[:3]:
        np.testing.assert_array_equal(run(*(array[chosen] for array in rows)), y[chosen])


@pytest.mark.parametrize(
    ("settings", "parallel", "message"),
    [
        ({"batch_invariant": True}, {"capacity_factor": 2, "expert": 2}, "with a capacity_factor"),
        ({"batch_invariant": True}, {"dispatch": "all_gather", "expert": 2}, "order of its sum"),
        ({"batch_invariant": True}, {"dispatch": "direct_ring", "expert": 2}, "order of its sum"),
        ({"compute_format": "fp8"}, {"tensor": 2}, "would round the activations otherwise"),
        ({"compute_format": "int8"}, {"tensor": 2, "expert": 2}, "4 devices cannot share 2 whole"),
    ],
)
def test_what_cannot_hold_is_refused(settings, parallel, message):
    settings, experts = (
        settings | {"parallel": parallel_over(**parallel)},
        random_experts(2, 64, 256),
    )
    with pytest.raises(ValueError, match=message):
        MoE(64, 256, 2, 2, **settings, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=message):
        moe_jax.apply_experts(normal(0, (4, 64)), *random_routes(4, 2, 1), experts, **settings)
