"""Every family computes what transformers' own block does, and survives a load and a save."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import (
    add_lora,
    list_moe_layers,
    load_adapters,
    load_layer,
    load_layers,
    load_settings,
    merge_lora,
    save_adapters,
    save_layers,
)
from moe_jax._checkpoints.families.table import FAMILIES, REFUSED
from moe_jax._checkpoints.files import Folder
from moe_jax._checkpoints.model import Model
from tests.support.processes import torch_python
from tests.support.trained import as_if_trained

from .every_family import HIDDEN, MODELS
from .tiny import (
    assert_same_layers,
    differing_tensors,
    edit_json,
    edit_settings,
    edit_tensors,
    relative_error,
)

pytestmark = pytest.mark.slow
NAMES = [name.replace("/", "+") for name in MODELS]
# Parts of a model other than its language model.
NOT_LANGUAGE_MODELS = {"dots3_note_vision_encoder", "qwen3_omni_moe_talker_text"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Made once, in the folder that all of a run's workers share."""
    base, script = tmp_path_factory.getbasetemp(), Path(__file__).with_name("make_every_family.py")
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "every_family"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (folder / "types.json").exists():
            subprocess.run([torch_python(), script, folder], check=True)
    return folder


@jax.jit
def run(layer, x, router_input, token_ids):
    inputs = {"router_input": router_input} if layer.needs_router_input else {}
    return layer(x, **inputs, token_ids=token_ids if layer.routing_table_size else None)


def test_every_type_is_loaded_or_refused_with_a_reason(made):
    types = set(json.loads((made / "types.json").read_bytes())) - NOT_LANGUAGE_MODELS
    assert len(types) > 75
    assert types <= {*FAMILIES, *REFUSED}
    tested = [Model(Folder(made / name / "fused"), ()).family for name in NAMES]
    assert [name for name, family in FAMILIES.items() if family not in tested] == []


@pytest.mark.parametrize("name", NAMES)
def test_matches_transformers_and_is_saved_bit_for_bit(made, name, tmp_path):
    expected = dict(np.load(made / name / "expected.npz"))
    numbers, loaded = expected.pop("layers").tolist(), []
    for layout in "original", "fused":
        source = made / name / layout
        assert list_moe_layers(source) == numbers != []
        loaded.append(load_layers(source, dtype=jnp.float32, progress=False))
        blank = shutil.copytree(source, tmp_path / f"blank-{layout}")
        with edit_tensors(blank) as tensors:
            tensors |= {key: np.zeros_like(tensor) for key, tensor in tensors.items()}
        save_layers(tmp_path / layout, dict(zip(numbers, loaded[-1], strict=True)), like=blank)
        assert differing_tensors(tmp_path / layout, source) == []
    for original, fused, y in zip(*loaded, expected.pop("y"), strict=True):
        assert_same_layers(original, fused)
        assert relative_error(run(original, **expected), y) < 1e-5


def test_qwen3_vl_as_its_publisher_orders_the_fused_tensors(made, copy):
    folder = copy(made / "qwen3_vl_moe/fused")
    with edit_tensors(folder) as tensors:
        tensors |= {name: t.swapaxes(1, 2).copy() for name, t in tensors.items() if t.ndim == 3}
    assert_same_layers(load_layer(folder, 3), load_layer(made / "qwen3_vl_moe/fused", 3))


@pytest.mark.parametrize(
    ("name", "model_type", "absent", "added"),
    [
        ("minimax_m3_vl", "minimax_m3", "mlp_layer_types", {"moe_layer_freq": [0, 0, 1, 1]}),
        ("step3p7", "step3p7", "mlp_layer_types", {"first_k_dense_replace": 2}),
        ("kimi_k25", "kimi_k2", "hidden_size", {"hidden_size": HIDDEN}),
        ("deepseek_v4", "deepseek_v4", "mlp_layer_types", {"num_hash_layers": 1}),
    ],
)
def test_the_publishers_own_type_and_spelling(made, copy, name, model_type, absent, added):
    folder = copy(source := made / name / "original")
    with edit_json(folder / "config.json") as config:
        flat = config.pop("text_config", {}) or dict(config)
        del flat[absent]
        config.clear()
        config.update(flat | added | {"model_type": model_type})
    assert list_moe_layers(folder) == list_moe_layers(source)
    for layer in list_moe_layers(source):
        assert load_settings(folder, layer) == load_settings(source, layer)


def test_kimi_k3_follows_its_formulas(made, copy, tmp_path):
    """transformers has Kimi's block without the latent space and SiTU, so NumPy computes these."""
    folder, block = copy(made / "kimi_linear/original"), "model.layers.2.block_sparse_moe."
    situ = {"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5}
    edit_settings(folder, situ | {"routed_expert_hidden_size": 12, "latent_moe_use_norm": True})
    rng = np.random.default_rng(0)
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(f"{block}experts.")]:
            tensors[name] = (tensors[name][:12] if "w2" in name else tensors[name][:, :12]).copy()
        for name, shape in {"down_proj": (12, 16), "up_proj": (16, 12), "norm": (12,)}.items():
            tensors[f"{block}routed_expert_{name}.weight"] = rng.standard_normal(shape, np.float32)

    def weight(name):
        return tensors[f"{block}{name}.weight"].astype(np.float64).T

    def mlp(x, module, *names):
        gate, up, down = (weight(f"{module}.{name}") for name in names)
        capped = 1.5 * np.tanh(x @ gate / 1.5) * 2.5 * np.tanh(x @ up / 2.5)
        return capped / (1 + np.exp(-x @ gate)) @ down

    layer, x = load_layer(folder, 2, dtype=jnp.float32), rng.standard_normal((9, 16), np.float32)
    ids, weights = map(np.asarray, load_layer(made / "kimi_linear/original", 2).route(x))
    latent = x @ weight("routed_expert_down_proj")
    each = np.stack([mlp(latent, f"experts.{e}", "w1", "w3", "w2") for e in range(12)], axis=1)
    total = (np.take_along_axis(each, ids[..., None], 1) * weights[..., None]).sum(1)
    normed = total / np.sqrt((total**2).mean(1, keepdims=True) + 0.1) * weight("routed_expert_norm")
    shared = mlp(x, "shared_experts", "gate_proj", "up_proj", "down_proj")
    assert relative_error(layer(x), normed @ weight("routed_expert_up_proj") + shared) < 1e-5

    layer.latent_norm_scale[...] *= 2
    save_layers(tmp_path / "saved", {2: layer}, like=folder)
    assert differing_tensors(tmp_path / "saved", folder) == [f"{block}routed_expert_norm.weight"]


def test_peft_loads_our_adapters_and_we_load_its_own(made, tmp_path):
    """By default for each way to hold experts. MOE_JAX_EVERY_FAMILY=1 takes every model."""
    kinds = {}
    for name in NAMES:
        model = Model(Folder(made / name / "fused"), ())
        kind = model.family.held, model.family.held_layouts[:2]
        kinds[name if os.environ.get("MOE_JAX_EVERY_FAMILY") else kind] = name, model
    bases = {}
    for name, model in kinds.values():
        like, number = made / name / "fused", model.moe_layers[-1]
        base = load_layer(like, number, dtype=jnp.float32)
        layers = {number: as_if_trained(add_lora(base, 2, 3, targets="all", rngs=nnx.Rngs(0)))}
        if model.family.held.obstacle:
            with pytest.raises(ValueError, match="PEFT cannot adapt each expert"):
                save_adapters(tmp_path / name / "ours", layers, like=like)
            continue
        save_adapters(tmp_path / name / "ours", layers, like=like)
        bases[name] = number, base, layers[number]
    script = Path(__file__).with_name("record_peft.py")
    subprocess.run([torch_python(), script, tmp_path], check=True)
    for name, (number, base, tuned) in bases.items():
        inputs, like = dict(np.load(made / name / "expected.npz")), made / name / "fused"
        _, untuned = inputs.pop("layers"), inputs.pop("y")[-1]
        ours, theirs = (
            load_adapters(tmp_path / name / whose, {number: base}, like=like)[number]
            for whose in ("ours", "theirs")
        )
        assert_same_layers(ours, tuned)
        outputs = np.load(tmp_path / name / "outputs.npz")
        for layer, y in (ours, outputs["ours"]), (theirs, outputs["theirs"]):
            assert relative_error(run(merge_lora(layer), **inputs), y) < 1e-5, name
            assert relative_error(untuned, y) > 0.02, name
