"""A quantised checkpoint that is damaged, or that no format can hold, is refused by name."""

import numpy as np
import pytest

from moe_jax import load_layer

from .tiny import QUANTIZED, edit_settings, edit_tensors

EXPERTS = "model.layers.0.mlp.experts."
WEIGHTS = "config_groups.group_0.weights"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gptq", "desc_act", True),
        ("gptq", "bits", 3),
        ("gptq", "group_size", 16),
        ("gptq", "checkpoint_format", "marlin"),
        ("awq", "version", "gemv"),
        ("awq", "zero_point", False),
        ("fp8_block", "weight_block_size", [64, 64]),
        ("fp8_block", "activation_scheme", "static"),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_AWQ"),
        ("compressed_nvfp4", "config_groups.group_0.format", "marlin-24"),
        ("fp8_block", "scale_fmt", "e5m3"),
        ("gptq", "dynamic", {"(": {}}),
        ("compressed_nvfp4", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("compressed_int4_zeros", f"{WEIGHTS}.num_bits", 3),
        ("compressed_fp8", f"{WEIGHTS}.strategy", "group"),
        ("compressed_fp8", "config_groups.group_0.input_activations", None),
    ],
)
def test_unsupported_setting(copy, name, key, value):
    folder = copy(QUANTIZED / name)
    edit_settings(folder, {f"quantization_config.{key}": value})
    with pytest.raises(ValueError, match=rf"config\.{key} in .*config\.json is .*does not support"):
        load_layer(folder, 0)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"quantization_config.sym": True}, "qzeros in .* other than 8"),
        ("awq", {"quantization_config.group_size": 64}, r"scales in .* has shape \(2, 96\)"),
        ("gptq", {"quantization_config.dynamic": {"-:.*": {}}}, "nothing in .*dynamic"),
        ("modelopt_mixed", {"quantization_config.quantized_layers": {}}, "nothing in .*_layers"),
        ("compressed_mixed", {"quantization_config.config_groups": {}}, "nothing in .*_groups"),
        ("gptq", {"quantization_config": None}, "stored as I32, .* no quantization_config"),
        ("fp8_fused", {"quantization_config.activation_scheme": "static"}, "lacks .*input_scale"),
        ("fp8_block_fused", {"moe_intermediate_size": 200}, "I a multiple of 128"),
        ("fp8_block", {"quantization_config.weight_block_size": None}, "one scale a matrix"),
    ],
)
def test_settings_that_contradict_the_tensors(copy, name, changes, message):
    folder = copy(QUANTIZED / name)
    edit_settings(folder, changes)
    with pytest.raises(ValueError, match=message):
        load_layer(folder, 0)


def filled_with(value):
    return lambda tensor: np.full_like(tensor, value)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("gptq", "1.up_proj.g_idx", lambda t: t[::-1].copy(), "reordered groups"),
        ("gptq", "1.up_proj.bias", lambda _: np.ones(96, np.float16), "is not zero"),
        ("awq", "1.up_proj.scales", filled_with(np.inf), "NaN or infinite"),
        ("awq", "1.up_proj.qweight", lambda t: t.view(np.float32), "F32, but should be I32"),
        ("mxfp4", "down_proj_scales", filled_with(255), "NaN"),
        ("modelopt_nvfp4", "1.up_proj.weight_scale", filled_with(np.nan), "NaN"),
        ("modelopt_fp8", "1.up_proj.input_scale", filled_with(0), "must be positive"),
        ("compressed_nvfp4", "1.up_proj.weight_global_scale", filled_with(0), "must be positive"),
        ("compressed_fp8", "1.up_proj.weight_scale", lambda t: t.repeat(96), "one scale a matrix"),
        ("fp8_block", "1.up_proj.weight_scale_inv", lambda t: t.T.copy(), r"shape \(2, 1\)"),
        ("fp8_block", "1.up_proj.weight", lambda t: t.astype(np.float16), "all be in one format"),
        (
            "compressed_int4_zeros",
            "1.up_proj.weight_g_idx",
            lambda _: np.arange(64, dtype=np.int32) % 2,
            "reordered groups",
        ),
    ],
)
def test_bad_tensor(copy, name, tensor, change, message):
    folder = copy(QUANTIZED / name)
    with edit_tensors(folder) as tensors:
        tensors[EXPERTS + tensor] = change(tensors.get(EXPERTS + tensor))
    with pytest.raises(ValueError, match=rf"{tensor} in .*model\.safetensors .*{message}"):
        load_layer(folder, 0)


def test_missing_scale(copy):
    folder = copy(QUANTIZED / "fp8_block")
    with edit_tensors(folder) as tensors:
        del tensors[f"{EXPERTS}1.up_proj.weight_scale_inv"]
    with pytest.raises(ValueError, match=r"lacks the tensor .*1\.up_proj\.weight_scale_inv"):
        load_layer(folder, 0)


def test_a_scale_that_would_go_unused(copy):
    folder = copy(QUANTIZED / "modelopt_nvfp4")
    with edit_tensors(folder) as tensors:
        tensors[f"{EXPERTS}1.up_proj.pre_quant_scale"] = np.ones(64, np.float32)
    with pytest.raises(ValueError, match=r"does not account for: .*pre_quant_scale"):
        load_layer(folder, 0)


def test_weights_that_the_kernels_cannot_decode(copy):
    folder = copy(QUANTIZED / "mxfp4")
    with edit_tensors(folder) as tensors:
        name = EXPERTS + "down_proj_scales"
        tensors[name] = np.full_like(tensors[name], 127 + 36)
    with pytest.raises(ValueError, match=r"scales of the checkpoint's w_down reach 4\.1e\+11"):
        load_layer(folder, 0)
