"""Every family computes what transformers computes, and knows which of its layers are dense."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import ClampedSwiGLU, list_moe_layers, load_layer, load_settings

from .tiny import (
    FAMILIES,
    assert_same_layers,
    edit_json,
    edit_settings,
    edit_tensors,
    relative_error,
)

NAMES = sorted(folder.name for folder in FAMILIES.iterdir())


def assert_matches(folder, family):
    with np.load(FAMILIES / family / "expected.npz") as expected:
        assert list_moe_layers(folder) == expected["layers"].tolist() != []
        for layer, y in zip(expected["layers"], expected["y"], strict=True):
            module = load_layer(folder, layer, dtype=jnp.float32)
            assert relative_error(module(expected["x"]), y) < 1e-5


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
    settings = load_settings(folder)
    assert settings["top_k"] == 1
    assert isinstance(settings["routing"].normalize, bool)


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
        ("qwen2_moe", {"model_type": "qwen3_moe"}, "shared_expert_intermediate_size in .* is 20"),
        ("olmoe", {"router_temperature": 0.5}, "router_temperature in .*does not know this"),
        ("olmoe", {"routed_scaling_factor": 2.5}, "routed_scaling_factor in .*does otherwise"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob in .*does otherwise"),
        ("mixtral", {"normalize_expert_weights": False}, "normalize_expert_weights in"),
        ("mixtral", {"swiglu_beta": 0.0}, "swiglu_beta in .*does not know this"),
        ("mixtral", {"mlp_multiplier": 0.5}, "mlp_multiplier in .*does not know this"),
        ("mixtral", {"mlp_hidden_act": "relu2"}, "mlp_hidden_act in .*does otherwise"),
        ("qwen2_moe", {"use_shared_expert_gate": False}, "expert_gate in .*does otherwise"),
        ("mixtral", {"expert_capacity": 4}, "expert_capacity in .*does not know this"),
        ("mixtral", {"swiglu_limit": 7.0}, "swiglu_limit in .*does not know this"),
        ("mixtral", {"mlp_layer_types": ["sparse", "odd"]}, "mlp_layer_types in .*one of dense"),
        ("mixtral", {"model_type": "zaya"}, '"zaya", .*carries a state'),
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


def test_a_null_does_not_normalise(copy):
    folder = copy(FAMILIES / "glm4_moe/original")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"norm_topk_prob": None}))
    assert load_settings(folder)["routing"].normalize is False


def test_settings_that_change_nothing(copy):
    folder = copy(FAMILIES / "mixtral/original")
    harmless = {"scoring_func": "softmax", "n_group": 1, "moe_aux_loss": 0.1, "moe_new": False}
    edit_settings(folder, harmless | {"moe_colour": "red"})
    with pytest.raises(ValueError, match=r"pass ignore_settings=\['moe_colour'\]"):
        list_moe_layers(folder)
    settings = load_settings(folder, ignore_settings=["moe_colour"])
    assert settings == load_settings(FAMILIES / "mixtral/original")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"moe_layer_freq": [0, 1, 0, 1]}, [1, 3]),
        ({"moe_layers_enum": "0, 3"}, [0, 3]),
        ({"first_k_dense_replace": 1, "mlp_layer_types": ["sparse"] + ["dense"] * 3}, [0]),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-E*E"}, [2, 4]),
    ],
)
def test_ways_to_say_which_layers_are_dense(copy, changes, expected):
    folder = copy(FAMILIES / "deepseek_v3/original")
    of_nemotron = {"mlp_hidden_act": "relu2", "moe_shared_expert_intermediate_size": 16}
    edit_settings(folder, {"num_hidden_layers": 4} | changes)
    if "model_type" in changes:
        edit_settings(folder, of_nemotron)
    assert list_moe_layers(folder, ignore_settings=["first_k_dense_replace"]) == expected


def test_a_multi_token_prediction_block_is_the_layer_after_the_last(copy):
    folder = copy(FAMILIES / "deepseek_v3/original")
    with pytest.raises(ValueError, match="layer must be between 0 and 1"):
        load_layer(folder, 2)
    with edit_tensors(folder) as tensors:
        block = {name: tensor for name, tensor in tensors.items() if "layers.1.mlp" in name}
        tensors |= {name.replace("layers.1", "layers.2"): -t for name, t in block.items()}
    assert list_moe_layers(folder) == [1]
    np.testing.assert_array_equal(load_layer(folder, 2).w_up[...], -load_layer(folder, 1).w_up[...])


@pytest.mark.parametrize(
    ("name", "is_split"),
    [
        ("{part}_projs.{expert}", False),
        ("{expert}.{part}_proj", False),
        ("{expert}.{part}_proj", True),
    ],
)
def test_gpt_oss_with_a_linear_layer_for_each_expert(copy, name, is_split):
    folder, experts = copy(FAMILIES / "gpt_oss/original"), "model.layers.0.mlp.experts."
    with edit_tensors(folder) as tensors:
        for member, suffix in {"weight": "", "bias": "_bias"}.items():
            parts = {p: tensors.pop(f"{experts}{p}_proj{suffix}") for p in ("gate_up", "down")}
            if is_split:
                both = parts.pop("gate_up")
                parts |= {"gate": both[..., ::2], "up": both[..., 1::2]}
            for part, stack in parts.items():
                for expert, own in enumerate(stack):
                    module = experts + name.format(part=part, expert=expert)
                    tensors[f"{module}.{member}"] = own.T.copy()
    assert_same_layers(load_layer(folder, 0), load_layer(FAMILIES / "gpt_oss/original", 0))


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
