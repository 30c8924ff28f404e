"""Adapters in PEFT's format: what is written, what is read, and what is refused."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from moe_jax import add_lora, load_adapters, load_layer, merge_lora, save_adapters, save_layers
from tests.support.data import assert_close
from tests.support.meshes import parallel_over
from tests.support.trained import as_if_trained

from .tiny import FAMILIES, TINY, assert_same_layers, edit_json, edit_settings, tensors_of

LIKE = FAMILIES / "qwen2_moe/original"
BLOCK = "base_model.model.model.layers.1.mlp"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base():
    return load_layer(LIKE, 1, dtype=jnp.float32)


@pytest.fixture(scope="module")
def tuned(base):
    return as_if_trained(add_lora(base, 2, 3, targets="all", rngs=nnx.Rngs(0)))


@pytest.fixture
def saved(tuned, tmp_path):
    save_adapters(tmp_path / "saved", {1: tuned}, like=LIKE)
    return tmp_path / "saved"


def load(folder, layer, **options):
    return load_adapters(folder, {1: layer}, like=LIKE, **options)[1]


@pytest.mark.parametrize("targets", ["all", "routed", ("w_up", "shared_w_down")], ids=str)
def test_adapters_come_back_bit_for_bit(base, targets, tmp_path):
    layer = as_if_trained(add_lora(base, 2, 3, targets=targets, rngs=nnx.Rngs(0)))
    save_adapters(tmp_path / "out", {1: layer}, like=LIKE)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {CONFIG, WEIGHTS}
    loaded = load(tmp_path / "out", base)
    assert (loaded.lora_rank, loaded.lora_alpha, loaded.lora_targets) == (2, 3, targets)
    assert_same_layers(loaded, layer)


@pytest.mark.slow
def test_a_sharded_layer_loads_and_saves_them(saved, tmp_path):
    parallel = parallel_over(expert=2, tensor=2)
    loaded = load(saved, load_layer(LIKE, 1, dtype=jnp.float32, parallel=parallel))
    assert loaded.lora_b_up[...].sharding.spec == jax.P("expert", None, "tensor")
    save_adapters(tmp_path / "again", {1: loaded}, like=LIKE)
    assert (tmp_path / "again" / WEIGHTS).read_bytes() == (saved / WEIGHTS).read_bytes()


def test_a_linear_layer_for_each_expert_as_in_transformers_4(base, tmp_path):
    """Only some have adapters, and one has a rank and an alpha of its own."""
    rng, (_, inner, hidden) = np.random.default_rng(0), base.w_down.shape
    tensors, expected = {}, np.array(base.w_down[...])
    for expert, rank, scale in (0, 2, 4 / 2**0.5), (2, 1, 5):
        a, b = (rng.standard_normal(s, np.float32) for s in [(rank, inner), (hidden, rank)])
        stem = f"{BLOCK}.experts.{expert}.down_proj"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        expected[expert] += scale * (b @ a).T
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": True, "use_dora": False}
    config |= {"rank_pattern": {"2.down_proj": 1}, "alpha_pattern": {r"2\.down.*": 5}}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    loaded = load(tmp_path, base)
    assert loaded.lora_targets == ("w_down",)
    assert_close(merge_lora(loaded).w_down[...], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora in .* only plain LoRA"),
        ({"peft_type": "IA3"}, "peft_type in .* only plain LoRA"),
        ({"init_lora_weights": "pissa"}, "over an unchanged base model"),
        ({"a_new_variant": {"on": 1}}, "a_new_variant in "),
        ({"r": 3}, "has shape .* the adapter's rank call for"),
        ({"lora_alpha": "3"}, "lora_alpha in .* must be"),
        ({"rank_pattern": {"(": 1}}, "is no regular expression"),
        (
            {"target_parameters": None},
            "target_parameters of adapter_config.json do not account for",
        ),
    ],
)
def test_settings_that_the_layer_cannot_follow_are_refused(base, saved, changes, message):
    with edit_json(saved / CONFIG) as config:
        config |= changes
    with pytest.raises(ValueError, match=message):
        load(saved, base)


@pytest.mark.parametrize("module", ["1.self_attn.q_proj", "1.mlp.gate", "11.mlp.experts"])
def test_other_adapters_are_left_out_only_on_request(base, tuned, saved, module):
    other = {f"base_model.model.model.layers.{module}.lora_A.weight": np.ones((2, 2), np.float32)}
    save_file(tensors_of(saved) | other, saved / WEIGHTS)
    with pytest.raises(ValueError, match=f"also has .*{module}.* ignore_others=True"):
        load(saved, base)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same_layers(load(saved, base, ignore_others=True), tuned)
    assert any("left out" in str(each.message) for each in caught) == (module == "1.mlp.gate")


def test_a_layers_own_adapters_are_never_left_out_or_doubled(base, tuned, saved):
    with pytest.raises(ValueError, match="Pass its base layer"):
        load(saved, tuned)
    with edit_json(saved / CONFIG) as config:
        config["target_parameters"] = None
    with pytest.raises(ValueError, match="do not account for"):
        load(saved, base, ignore_others=True)


@pytest.mark.parametrize(("size", "is_lost"), [(1e-4, True), (1.0, False)])
def test_an_export_says_if_it_rounds_an_adapter_away(tmp_path, size, is_lost):
    source = TINY / "original"
    tuned = add_lora(load_layer(source, 0), 2, rngs=nnx.Rngs(0))
    tuned.lora_b_up[...] += size
    with warnings.catch_warnings(record=True, action="always") as caught:
        save_layers(tmp_path / "out", {0: merge_lora(tuned, dtype="float32")}, like=source)
    assert any("rounded layer 0's w_up" in str(each.message) for each in caught) == is_lost


def test_damaged_or_foreign_files_are_refused(base, saved):
    tensors = tensors_of(saved)
    del tensors[f"{BLOCK}.shared_expert.up_proj.lora_B.weight"]
    save_file(tensors, saved / WEIGHTS)
    with pytest.raises(ValueError, match=r"lacks the tensor .*up_proj\.lora_B"):
        load(saved, base)
    save_file({"other": np.ones(1)}, saved / WEIGHTS)
    with pytest.raises(ValueError, match="no adapters for the experts of layers 1"):
        load(saved, base, ignore_others=True)
    (saved / WEIGHTS).rename(saved / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="pickles are never opened"):
        load(saved, base)


def test_saving_leaves_a_whole_folder_or_none(base, tuned, saved, monkeypatch, copy):
    with pytest.raises(FileExistsError, match="overwrites nothing"):
        save_adapters(saved, {1: tuned}, like=LIKE)
    with pytest.raises(ValueError, match=r"layers\[1\] has no adapters"):
        save_adapters(saved.parent / "out", {1: base}, like=LIKE)
    edit_settings(other := copy(LIKE), {"num_experts_per_tok": base.top_k + 1})
    with pytest.raises(ValueError, match=r"layers\[1\] has top_k"):
        save_adapters(saved.parent / "out", {1: tuned}, like=other)

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_adapters(saved.parent / "out", {1: tuned}, like=LIKE)
    assert set(saved.parent.iterdir()) == {saved, other}


def test_load_layer_points_to_add_lora():
    with pytest.raises(TypeError, match="Call add_lora on its result"):
        load_layer(LIKE, 1, lora_rank=2)
