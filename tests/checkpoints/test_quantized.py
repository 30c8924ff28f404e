"""Quantised checkpoints load with the values that their own libraries read from them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import moe_jax
from moe_jax import WeightFormat, dequantize, load_layer
from tests.support.marks import slow_except

from .tiny import (
    FAMILIES,
    QUANTIZED,
    differing_tensors,
    edit_json,
    edit_settings,
    edit_tensors,
    relative_error,
)

EXPERTS = "model.layers.0.mlp.experts."
WITH_ZERO_POINTS = WeightFormat("int4", 32, zero_point=True)
STATIC_FP8 = WeightFormat("fp8", input_scale=True)
FORMATS = {
    "awq": WITH_ZERO_POINTS,
    "compressed_fp8": STATIC_FP8,
    "compressed_fp8_block": WeightFormat("fp8_block"),
    "compressed_fp8_channel": WeightFormat("fp8", per_channel=True),
    "compressed_int4_channel": WeightFormat("int4", None),
    "compressed_int4_zeros": WITH_ZERO_POINTS,
    "compressed_int8": WeightFormat("int8"),
    "compressed_int8_packed": WeightFormat("int8", 32, zero_point=True),
    "compressed_mixed": WeightFormat("int4", 32),
    "compressed_mxfp4": WeightFormat("mxfp4"),
    "compressed_nvfp4": WeightFormat("nvfp4"),
    "fp8_block": WeightFormat("fp8_block"),
    "fp8_block_fused": WeightFormat("fp8_block", power_of_two=True),
    "fp8_fused": WeightFormat("fp8"),
    "fp8_with_fp4_experts": WeightFormat("mxfp4"),
    "gptq": WITH_ZERO_POINTS,
    "gptq_dynamic": WeightFormat("int4", 32),
    "gptq_gpt_oss": WITH_ZERO_POINTS,
    "gptq_int8": WeightFormat("int8", 32),
    "gptq_symmetric": WeightFormat("int4", None),
    "gptq_v2": WITH_ZERO_POINTS,
    "modelopt_fp8": STATIC_FP8,
    "modelopt_fp8_channel": WeightFormat("fp8", per_channel=True),
    "modelopt_mixed": WeightFormat("nvfp4"),
    "modelopt_nvfp4": WeightFormat("nvfp4"),
    "modelopt_nvfp4_fused": WeightFormat("nvfp4"),
    "mxfp4": WeightFormat("mxfp4"),
}
SHARED_FORMATS = {
    "awq": WITH_ZERO_POINTS,
    "fp8_block": WeightFormat("fp8_block"),
    "fp8_with_fp4_experts": WeightFormat("fp8_block", power_of_two=True),
    "modelopt_nvfp4_fused": WeightFormat("nvfp4"),
}
# These differ from another only in what the test of `dequantize=True` covers too.
ALIKE = {"compressed_int8", "compressed_mxfp4", "fp8_with_fp4_experts", "gptq_dynamic"}
ALIKE |= {"gptq_gpt_oss", "gptq_int8", "modelopt_fp8_channel", "modelopt_mixed"}
ONLY_AS_FLOATS = {"gptq_int2": "bits in .* is 2", "gptq_reordered": "desc_act in .* is true"}
EVERY_CHECKPOINT = sorted(folder.name for folder in QUANTIZED.iterdir())


def expected_of(name):
    with np.load(QUANTIZED / name / "expected.npz") as expected:
        return dict(expected)


def assert_has_values_of(layer, name):
    assert layer.weight_format == FORMATS[name]
    assert_are_values_of(dequantize(layer.experts), name)


def assert_are_values_of(experts, name):
    expected = expected_of(name)
    step = expected["step"]
    for matrix in ("w_gate", "w_up", "w_down"):
        values = np.asarray(getattr(experts, matrix))[:, ::step, ::step]
        # nvfp4 has three factors, which the libraries combine in another order.
        ulps = 2 if FORMATS.get(name) == WeightFormat("nvfp4") else 0
        np.testing.assert_array_max_ulp(values, expected[matrix], ulps)


@pytest.mark.parametrize("name", EVERY_CHECKPOINT)
def test_dequantize_gives_the_librarys_values_as_floats(name):
    layer = load_layer(QUANTIZED / name, 0, dequantize=True, dtype=jnp.float32)
    assert layer.weight_format is None
    assert_are_values_of(layer.experts, name)


@pytest.mark.parametrize("name", ONLY_AS_FLOATS)
def test_what_no_format_holds_names_dequantize(name):
    with pytest.raises(ValueError, match=f"{ONLY_AS_FLOATS[name]}.*pass dequantize=True"):
        load_layer(QUANTIZED / name, 0)


def test_a_config_that_quantises_only_the_cache():
    layer = load_layer(QUANTIZED / "compressed_cache", 0)
    assert (layer.weight_format, layer.w_up.dtype) == (None, jnp.bfloat16)


def test_modelopt_may_requantise_only_the_routed_experts_of_an_fp8_model(copy):
    folder = copy(QUANTIZED / "modelopt_nvfp4")
    rules = {EXPERTS.rstrip("."): {"quant_algo": "NVFP4"}}
    mixed = {"quant_method": "fp8", "quant_algo": "MIXED_PRECISION", "quantized_layers": rules}
    edit_settings(folder, {"quantization_config": mixed})
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.gate.weight"] = np.ones((3, 64), jnp.float8_e4m3fn)
        tensors["model.layers.0.mlp.gate.scale"] = np.float32([0.5])
    layer = load_layer(folder, 0)
    assert layer.weight_format == WeightFormat("nvfp4")
    np.testing.assert_array_equal(layer.w_router[...], 0.5)


@pytest.mark.parametrize("name", slow_except(FORMATS, *FORMATS.keys() - ALIKE))
def test_has_the_values_that_the_library_reads(name):
    layer, expected = load_layer(QUANTIZED / name, 0), expected_of(name)
    assert_has_values_of(layer, name)
    assert relative_error(dequantize(layer)(expected["x"]), expected["y"]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in FORMATS), ("fp8_with_fp4_experts", {"shared_weight_format": None})],
    ids=str,
)
def test_runs_quantised(name, settings):
    layer, expected = load_layer(QUANTIZED / name, 0, **settings), expected_of(name)
    has_fp8 = any("fp8" in f.name for f in (FORMATS[name], layer.shared_weight_format) if f)
    y = nnx.jit(moe_jax.MoE.__call__)(layer, expected["x"])
    # The fp8 formats also round activations, which the library's own result leaves out.
    assert relative_error(y, expected["y"]) < (0.1 if has_fp8 else 1e-5)
    if has_fp8:
        reference = load_layer(QUANTIZED / name, 0, backend="reference")
        assert relative_error(y, np.asarray(reference(expected["x"]))) < 1e-5


@pytest.mark.parametrize("name", ["awq", "compressed_int4_zeros", "gptq", "gptq_v2"])
def test_zero_points_0_and_15(name):
    """The checkpoints have an output with only positive weights, and one with only negative."""
    w_up = np.asarray(dequantize(load_layer(QUANTIZED / name, 0).experts.w_up))
    expected = expected_of(name)["w_up"]
    assert expected[..., 2].min() == 0 == expected[..., 5].max()
    np.testing.assert_array_equal(w_up[..., [2, 5]], expected[..., [2, 5]])


def test_nvfp4_gate_and_up_keep_their_own_global_scales(copy):
    folder = copy(QUANTIZED / "modelopt_nvfp4")
    with edit_tensors(folder) as tensors:
        for module, global_scale in (("1.gate_proj", 0.01), ("1.up_proj", 0.1)):
            tensors[f"{EXPERTS}{module}.weight"][...] = 0x53  # 1.5, then 3.
            tensors[f"{EXPERTS}{module}.weight_scale"][...] = 2
            tensors[f"{EXPERTS}{module}.weight_scale_2"][...] = global_scale
    experts = dequantize(load_layer(folder, 0).experts)
    column = np.tile(np.float32([3, 6]), 32)
    np.testing.assert_array_equal(experts.w_gate[1, :, 7], column * np.float32(0.01))
    np.testing.assert_array_equal(experts.w_up[1, :, 7], column * np.float32(0.1))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_block_scale_of_three_tenths_is_used_as_it_is(copy, dtype):
    folder = copy(QUANTIZED / "fp8_block")
    with edit_tensors(folder) as tensors:
        tensors[f"{EXPERTS}0.up_proj.weight"][...] = 1
        tensors[f"{EXPERTS}0.up_proj.weight_scale_inv"] = np.full((1, 2), 0.3, dtype)
    w_up = dequantize(load_layer(folder, 0).experts.w_up)
    np.testing.assert_array_equal(w_up[0], np.float32(dtype(0.3)))


def test_fused_fp8_may_have_a_scale_for_each_half(copy):
    folder = copy(QUANTIZED / "fp8_fused")
    with edit_tensors(folder) as tensors:
        name = f"{EXPERTS}gate_up_proj_scale_inv"
        tensors[name] = tensors[name] * np.float32([[1], [4]])
    experts, expected = dequantize(load_layer(folder, 0).experts), expected_of("fp8_fused")
    np.testing.assert_array_equal(experts.w_gate, expected["w_gate"])
    np.testing.assert_array_equal(experts.w_up, 4 * expected["w_up"])


def test_static_input_scales_are_kept_used_and_saved(copy, tmp_path):
    folder = copy(QUANTIZED / "compressed_fp8")
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    edit_settings(folder, {"quantization_config": settings})
    with edit_tensors(folder) as tensors:
        for expert in range(3):
            tensors[f"{EXPERTS}{expert}.down_proj.input_scale"][...] = 2.0 ** (30 + expert)
    layer = load_layer(folder, 0)
    assert_has_values_of(layer, "compressed_fp8")
    assert layer.experts.w_down.input_scale.tolist() == [2**32] * 3

    target = functools.partial(moe_jax.MoE, 64, 96, 3, 2, param_dtype=layer.param_dtype)
    empty = nnx.eval_shape(lambda: target(weight_format=STATIC_FP8, rngs=nnx.Rngs(0)))
    graph, abstract = nnx.split(empty)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(layer))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "saved", abstract))
    # Scales this large round every activation to zero.
    np.testing.assert_array_equal(restored(expected_of("compressed_fp8")["x"]), 0)


@pytest.mark.parametrize("name", ["compressed_fp8", "modelopt_fp8"])
@pytest.mark.parametrize("widest", ["gate_proj", "up_proj"])
def test_static_input_scales_are_the_largest_among_the_experts(copy, name, widest):
    folder = copy(QUANTIZED / name)
    with edit_tensors(folder) as tensors:
        for module in (f"{e}.{matrix}_proj" for e in range(3) for matrix in ("gate", "up", "down")):
            codes = tensors[f"{EXPERTS}{module}.weight"]
            codes[...] = np.eye(*codes.shape)
            tensors[f"{EXPERTS}{module}.weight_scale"][...] = 1
            tensors[f"{EXPERTS}{module}.input_scale"] = np.float32([1 / 448])
        tensors[f"{EXPERTS}1.{widest}.input_scale"] *= 16
        tensors[f"{EXPERTS}2.down_proj.input_scale"] *= 256
    layer, x = load_layer(folder, 0), jnp.full((1, 64), 16.0)
    for matrix, largest in {"w_gate": 16, "w_up": 16, "w_down": 256}.items():
        scales = getattr(layer.experts, matrix).input_scale
        np.testing.assert_array_equal(scales, [np.float32(largest / 448)] * 3)
    to_the_first = jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1))
    y = moe_jax.apply_experts(x, *to_the_first, layer.experts)
    np.testing.assert_allclose(y, 16 * 16, rtol=1e-6)


def test_a_quantised_layer_keeps_its_float32_router_and_takes_the_param_dtype(copy):
    folder = copy(QUANTIZED / "awq")
    with edit_tensors(folder) as tensors:
        name = "model.layers.0.mlp.gate.weight"
        tensors[name] = tensors[name].astype(np.float32)
    layer = load_layer(folder, 0, dtype=jnp.bfloat16)
    assert (layer.w_router.dtype, layer.param_dtype) == (jnp.float32, jnp.bfloat16)


def test_modelopt_settings_only_in_their_own_file(copy):
    folder = copy(QUANTIZED / "modelopt_nvfp4")
    with edit_json(folder / "config.json") as config:
        del config["quantization_config"]
    assert_has_values_of(load_layer(folder, 0), "modelopt_nvfp4")


def test_quantisation_settings_beside_a_text_config(copy):
    folder = copy(QUANTIZED / "modelopt_nvfp4_fused")
    (folder / "hf_quant_config.json").unlink()
    with edit_json(folder / "config.json") as config:
        quantization = config.pop("quantization_config")
        config.update(text_config=dict(config), quantization_config=quantization)
        config.update(model_type="llama4")
    assert_has_values_of(load_layer(folder, 0), "modelopt_nvfp4_fused")


def test_gptq_with_static_groups_and_biases_of_zero(copy):
    folder = copy(QUANTIZED / "gptq")
    edit_settings(
        folder, {"quantization_config.desc_act": True, "quantization_config.static_groups": True}
    )
    with edit_tensors(folder) as tensors:
        tensors[f"{EXPERTS}0.up_proj.bias"] = np.zeros(96, np.float16)
    assert_has_values_of(load_layer(folder, 0), "gptq")


def test_a_layer_that_the_quantiser_left_out(copy):
    folder = copy(FAMILIES / "olmoe/original")
    edit_settings(folder, {"quantization_config": {"quant_method": "fp8"}})
    layer = load_layer(folder, 0)
    assert layer.weight_format is None
    np.testing.assert_array_equal(
        layer.w_up[...], load_layer(FAMILIES / "olmoe/fused", 0).w_up[...]
    )


@pytest.mark.parametrize(("dtype", "shared"), [(None, jnp.float32), (jnp.bfloat16, jnp.bfloat16)])
def test_dtype_leaves_the_routed_experts_alone(dtype, shared):
    layer = load_layer(QUANTIZED / "awq", 0, dtype=dtype, shared_weight_format=None)
    assert_has_values_of(layer, "awq")
    assert (layer.shared_w_up.dtype, layer.w_router.dtype) == (shared, jnp.bfloat16)


@pytest.mark.parametrize("name", slow_except(SHARED_FORMATS, "awq", "fp8_with_fp4_experts"))
def test_a_quantised_shared_expert_stays_so(name):
    layer, floats = (load_layer(QUANTIZED / name, 0, dequantize=each) for each in (False, True))
    assert (layer.shared_weight_format, floats.shared_weight_format) == (SHARED_FORMATS[name], None)
    # nvfp4 has three factors, which the two readings combine in another order.
    compare = functools.partial(np.testing.assert_array_max_ulp, maxulp=2 * ("nvfp4" in name))
    jax.tree.map(compare, dequantize(layer.shared_experts), floats.shared_experts)


def test_a_shared_expert_has_the_files_bits_and_its_own_static_scales(copy, tmp_path):
    folder, shared = copy(QUANTIZED / "fp8_block"), "model.layers.0.mlp.shared_experts."
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    edit_settings(folder, {"quantization_config": settings})
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
            tensors[name] = tensors[name][:1, 0]
            tensors[name.replace("weight_scale_inv", "input_scale")] = np.float32([8])
        for matrix, scale in {"gate": 2, "up": 1, "down": 4}.items():
            tensors[f"{shared}{matrix}_proj.input_scale"][...] = scale
    layer = load_layer(folder, 0)
    for matrix, scale in {"gate": 2, "up": 2, "down": 4}.items():
        own, stored = getattr(layer, f"shared_w_{matrix}")[...].to_codes(), f"{shared}{matrix}_proj"
        assert np.asarray(own["codes"]).T.tobytes() == tensors[f"{stored}.weight"].tobytes()
        assert (own["scales"], own["input_scale"]) == (tensors[f"{stored}.weight_scale_inv"], scale)
    moe_jax.save_layers(tmp_path / "saved", {0: layer}, like=folder)
    assert differing_tensors(tmp_path / "saved", folder) == []


def test_a_shared_expert_that_no_one_format_holds_becomes_floats(copy):
    folder, down = copy(QUANTIZED / "fp8_block"), "model.layers.0.mlp.shared_experts.down_proj"
    with edit_tensors(folder) as tensors:
        tensors[f"{down}.weight"] = tensors[f"{down}.weight"].astype(jnp.bfloat16)
        del tensors[f"{down}.weight_scale_inv"]
    layer, whole = load_layer(folder, 0), load_layer(QUANTIZED / "fp8_block", 0)
    assert (layer.weight_format, layer.shared_weight_format) == (whole.weight_format, None)
    np.testing.assert_array_equal(layer.shared_w_up[...], dequantize(whole.shared_w_up[...]))


def test_only_the_checkpoint_chooses_the_shared_experts_format():
    with pytest.raises(TypeError, match="takes only None"):
        load_layer(QUANTIZED / "awq", 0, shared_weight_format="int8")


def test_gives_the_same_state_as_the_constructor():
    built = nnx.eval_shape(
        lambda: moe_jax.MoE(64, 96, 3, 2, weight_format=WITH_ZERO_POINTS, rngs=nnx.Rngs(0))
    )
    loaded = load_layer(QUANTIZED / "gptq", 0, dtype=jnp.float32)
    described = [
        jax.tree.map(lambda array: (array.shape, array.dtype), nnx.to_pure_dict(nnx.state(module)))
        for module in (built, loaded)
    ]
    assert described[0] == described[1]
