"""Sound checkpoints load, and compute what transformers computes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import MoE
from moe_jax._checkpoints import list_moe_layers, load_layer

from .tiny import (
    FAMILIES,
    INDEX,
    ROUTER,
    TINY,
    assert_matches_transformers,
    edit_json,
    edit_tensors,
    shards_of,
)


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("layout", ["original", "fused", "sharded", "headless"])
def test_matches_transformers(layout, layer):
    assert_matches_transformers(load_layer(TINY / layout, layer=layer, dtype=jnp.float32), layer)


@pytest.mark.parametrize("hidden_act", ["swish", "gelu_pytorch_tanh", "gelu_new"])
def test_honours_hidden_act(single, hidden_act):
    with edit_json(single / "config.json") as config:
        config["hidden_act"] = hidden_act
    assert_matches_transformers(load_layer(single, 0, dtype=jnp.float32), 0, hidden_act)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, "bfloat16"), (jnp.float32, "float32"), ("float16", "float16")]
)
def test_keeps_the_stored_dtype_unless_given_one(dtype, expected):
    module = load_layer(TINY / "original", 0, dtype=dtype)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(module.experts)} == {expected}
    assert module.w_router.dtype == ("float32" if expected == "float32" else "bfloat16")
    assert module.param_dtype == expected
    assert module.dtype is None


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("family", "name"),
    [("gpt_oss", "b_router"), ("qwen2_moe", "shared_w_router"), ("deepseek_v3", "selection_bias")],
)
def test_no_part_of_the_router_is_rounded(copy, family, name, dtype):
    folder = copy(FAMILIES / family / "original")
    with edit_tensors(folder) as tensors:
        for key in tensors:  # Now no 16-bit type holds them.
            tensors[key] = tensors[key].astype(np.float32) * np.float32(1.001)
    index = list_moe_layers(folder)[0]
    exact, narrow = load_layer(folder, index), load_layer(folder, index, dtype=dtype)
    assert narrow.w_up.dtype == narrow.param_dtype == dtype
    for part in ("w_router", name):
        values = (getattr(layer, part)[...] for layer in (narrow, exact))
        np.testing.assert_array_equal(*values, strict=True)


def test_each_tensor_keeps_its_own_dtype_whatever_the_config_says(single):
    with edit_tensors(single) as tensors:
        for name in tensors:
            tensors[name] = tensors[name].astype(np.float32 if name == ROUTER else np.float16)
    module = load_layer(single, 0)
    assert (module.w_router.dtype, module.w_up.dtype) == (jnp.float32, jnp.float16)
    assert module.param_dtype == jnp.float16


def test_gives_the_same_module_as_the_constructor():
    module = load_layer(TINY / "original", np.int64(1), dtype=jnp.float32, backend="reference")
    built = MoE(16, 8, 5, 3, backend="reference", rngs=nnx.Rngs(0))
    assert module.backend == "reference"
    assert jax.tree.structure(nnx.state(module)) == jax.tree.structure(nnx.state(built))
    assert_matches_transformers(lambda x: nnx.jit(MoE.__call__)(module, x), 1)
    nnx.update(module, nnx.state(built))
    np.testing.assert_array_equal(module.w_up[...], built.w_up[...])


def test_needs_only_the_shards_that_hold_the_layer(sharded):
    unneeded = shards_of("") - shards_of("model.layers.1.block_sparse_moe.")
    assert unneeded
    for shard in unneeded:
        (sharded / shard).unlink()
    assert_matches_transformers(load_layer(sharded, 1), 1)


def test_overwriting_the_file_leaves_a_loaded_layer_alone(single):
    module = jax.block_until_ready(load_layer(single, 0))
    path = single / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert_matches_transformers(module, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_reads_json_as_windows_saves_it(sharded, encoding):
    for path in (sharded / "config.json", sharded / INDEX):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_matches_transformers(load_layer(sharded, 0), 0)


@pytest.mark.parametrize("source", ["single", "./single/", "~/single"])
def test_takes_a_folder_as_a_string(single, monkeypatch, source):
    monkeypatch.chdir(single.parent)
    monkeypatch.setenv("HOME", str(single.parent))
    assert_matches_transformers(load_layer(source, 0), 0)


def test_imports_no_optional_package_up_front():
    code = (
        "import sys; sys.modules.update(safetensors=None, huggingface_hub=None, torch=None); "
        "import moe_jax._checkpoints"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=TINY.parents[2])
