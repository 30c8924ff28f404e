"""Every family computes what transformers computes, and knows which of its layers are dense."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import ClampedSwiGLU, MoE, list_moe_layers, load_layer
from moe_jax._checkpoints import families, load

from .tiny import FAMILIES, edit_json, edit_settings, edit_tensors, relative_error

NAMES = sorted(folder.name for folder in FAMILIES.iterdir())


def assert_matches(folder, family):
    with np.load(FAMILIES / family / "expected.npz") as expected:
        assert list_moe_layers(folder) == expected["layers"].tolist() != []
        for layer, y in zip(expected["layers"], expected["y"], strict=True):
            module = load_layer(folder, layer, dtype=jnp.float32)
            assert relative_error(module(expected["x"]), y) < 1e-5


def test_every_family_has_a_checkpoint():
    assert set(families.FAMILIES) <= {*NAMES, "granitemoe"}


@pytest.mark.parametrize("layout", ["original", "fused"])
@pytest.mark.parametrize("family", NAMES)
def test_matches_transformers(family, layout):
    assert_matches(FAMILIES / family / layout, family)


@pytest.mark.parametrize(
    ("family", "absent", "added"),
    [
        ("gpt_oss", ["swiglu_alpha"], {"experts_per_token": 2}),
        ("qwen3_moe", ["num_local_experts", "mlp_only_layers"], {"num_experts": 4}),
        ("llama4_text", ["moe_layers"], {}),
        ("deepseek_v3", [], {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
    ],
)
def test_reads_configs_from_before_transformers_5(copy, family, absent, added):
    folder = copy(FAMILIES / family / "original")
    with edit_json(folder / "config.json") as config:
        for key in absent:
            del config[key]
        config.update(added)
    assert_matches(folder, family)


@pytest.mark.parametrize("family", NAMES)
def test_a_family_states_whether_it_normalises_so_that_one_choice_loads(copy, family):
    folder = copy(FAMILIES / family / "original")
    edit_settings(folder, {"text_config." * (family == "llama4") + "num_experts_per_tok": 1})
    with mock.patch.object(load, "MoE", wraps=MoE) as constructor:
        assert load_layer(folder, list_moe_layers(folder)[0]).top_k == 1
    assert isinstance(constructor.call_args.kwargs["routing"].normalize, bool)


def test_honours_swiglu_alpha(copy):
    folder = copy(FAMILIES / "gpt_oss/original")
    edit_settings(folder, {"swiglu_alpha": 1.25})
    assert load_layer(folder, 0).activation == ClampedSwiGLU(1.25, 1.0, 2.0)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_the_selection_bias_keeps_its_precision(copy, dtype):
    folder = copy(FAMILIES / "deepseek_v3/original")
    with edit_tensors(folder) as tensors:
        stored = tensors["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert (stored.astype(jnp.bfloat16) != stored).any()
    np.testing.assert_array_equal(load_layer(folder, 1, dtype=dtype).selection_bias[...], stored)


def test_one_wider_expert_is_not_rounded_to_fit_the_others(copy):
    folder = copy(FAMILIES / "olmoe/original")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.experts.2.up_proj.weight"] = np.full((8, 16), 0.3, np.float32)
    np.testing.assert_array_equal(load_layer(folder, 0).w_up[2], np.float32(0.3))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe", "qwen3_moe", "llama4"])
def test_a_dense_layer(family):
    with pytest.raises(ValueError, match=r"Layer 0 is dense, .*config\.json\. .*layers are: 1\."):
        load_layer(FAMILIES / family / "original", 0)


def test_a_layer_out_of_range_names_those_available(copy):
    folder = copy(FAMILIES / "qwen2_moe/original")
    edit_settings(folder, {"num_hidden_layers": 9, "mlp_only_layers": [0, 2]})
    with pytest.raises(ValueError, match=r"but got 9\. The MoE layers are: 1, 3 to 8\."):
        load_layer(folder, 9)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func in .* is "softmax"'),
        ("deepseek_v3", {"topk_method": "greedy"}, 'topk_method in .* is "greedy"'),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq in .* is 2"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group in .* at most n_group, 4"),
        ("deepseek_v3", {"n_group": 5}, r"config\.json .*num_groups must divide"),
        ("deepseek_v3", {"routed_scaling_factor": "2.5"}, "routed_scaling_factor .* a number"),
        ("deepseek_v3", {"n_shared_experts": 0}, "does not account for: .*shared_experts"),
        ("olmoe", {"norm_topk_prob": "false"}, "norm_topk_prob .* true or false"),
        ("olmoe", {"num_local_experts": 3}, r"num_experts .*config\.json must agree"),
        ("qwen2_moe", {"mlp_only_layers": "0"}, "mlp_only_layers .* a list of integers"),
        ("qwen2_moe", {"model_type": "qwen3_moe"}, "does not account for: .*shared_expert"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit in .* positive"),
        ("llama4", {"text_config.hidden_size": None}, r"lacks the setting text_config\.hidden"),
        ("llama4", {"text_config": []}, "text_config in .* must be a mapping"),
    ],
)
def test_bad_setting(copy, family, changes, message):
    folder = copy(FAMILIES / family / "original")
    edit_settings(folder, changes)
    with pytest.raises(ValueError, match=message):
        load_layer(folder, 1)


def test_a_missing_expert(copy):
    folder = copy(FAMILIES / "mixtral/original")
    name = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    with edit_tensors(folder) as tensors:
        del tensors[name]
    with pytest.raises(ValueError, match=f"safetensors lacks the tensor {name} .*nearest.*experts"):
        load_layer(folder, 0)


def test_a_block_under_two_names(copy):
    folder = copy(FAMILIES / "mixtral/original")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.gate.weight"] = np.zeros((4, 16), np.float32)
    with pytest.raises(ValueError, match=r"under both .*block_sparse_moe\. and .*mlp\."):
        load_layer(folder, 0)
