"""Each bad argument or damaged checkpoint gets a message with the cause and the file."""

import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax._checkpoints import load_layer

from .tiny import DOWN, INDEX, ROUTER, TINY, edit_json, edit_tensors, shards_of


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"layer": 2}, ValueError, r"between 0 and 1, .*config\.json is 2, but got 2"),
        ({"layer": -1}, ValueError, "layer must be at least 0"),
        ({"layer": "1"}, TypeError, "layer must be an integer"),
        ({"layer": 1.0}, TypeError, "layer must be an integer"),
        ({"layer": True}, TypeError, "layer must be an integer"),
        ({"dtype": jnp.int8}, TypeError, "dtype must be float32"),
        ({"backend": "fast"}, ValueError, "^backend must be one of"),
        ({"revision": "main"}, ValueError, "applies to a Hub repository"),
        ({"source": None}, TypeError, "source must be a folder"),
        ({"source": ""}, TypeError, "source must be a folder"),
        ({"source": TINY / "original/config.json"}, NotADirectoryError, "is a file"),
        ({"source": TINY}, FileNotFoundError, r"tiny_granite has no config\.json.*expected\.npz"),
    ],
)
def test_bad_argument(arguments, kind, message):
    with pytest.raises(kind, match=message):
        load_layer(**{"source": TINY / "original", "layer": 0, **arguments})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama"}, r'config\.json is "llama".*It knows .*granitemoe'),
        ({"model_type": ["granitemoe"]}, r"model_type in .*config\.json"),
        ({"hidden_act": "gelu"}, r'hidden_act in .*config\.json is "gelu".*silu'),
        ({"quantization_config": {"quant_method": "hqq"}}, r'config\.json is "hqq".*gptq'),
        ({"hidden_size": "16"}, r"hidden_size in .*config\.json .*integer, but got .16."),
        ({"num_local_experts": 0}, r"num_local_experts in .*config\.json .*at least 1"),
        ({"num_experts_per_tok": True}, r"num_experts_per_tok in .*config\.json .*True"),
        ({"num_experts_per_tok": 6}, r"config\.json .*top_k must be between 1 and 5"),
        ({"intermediate_size": 4}, r"safetensors has shape \(5, 16, 16\).*\(5, 8, 16\)"),
    ],
)
def test_bad_setting(single, settings, message):
    with edit_json(single / "config.json") as config:
        config.update(settings)
    with pytest.raises(ValueError, match=message):
        load_layer(single, 0)


@pytest.mark.parametrize("key", ["model_type", "num_experts_per_tok"])
def test_missing_setting(single, key):
    with edit_json(single / "config.json") as config:
        del config[key]
    with pytest.raises(ValueError, match=rf"config\.json lacks the setting {key}"):
        load_layer(single, 0)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b'{"a": 1,', b"\x80\x81", b"[]"])
def test_invalid_json(sharded, name, content):
    (sharded / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} (is not valid JSON|must hold a JSON object)"):
        load_layer(sharded, 0)


def test_missing_tensor(single):
    with edit_tensors(single) as tensors:
        tensors[DOWN.replace("weight", "qweight")] = tensors.pop(DOWN)
    with pytest.raises(ValueError, match=f"model.safetensors lacks the tensor {DOWN}.*qweight"):
        load_layer(single, 0)


def test_tensor_under_two_names(single):
    with edit_tensors(single) as tensors:
        tensors[ROUTER.replace(".layer.", ".")] = -tensors[ROUTER]
    with pytest.raises(ValueError, match=f"model.safetensors has both {ROUTER} and"):
        load_layer(single, 0)


def test_transposed_tensor(single):
    with edit_tensors(single) as tensors:
        tensors[DOWN] = tensors[DOWN].swapaxes(1, 2).copy()
    with pytest.raises(ValueError, match=rf"{DOWN} in .*safetensors has shape \(5, 8, 16\)"):
        load_layer(single, 0)


@pytest.mark.parametrize(("dtype", "name"), [(np.int8, "I8"), (jnp.float8_e4m3fn, "F8_E4M3")])
def test_quantised_tensor_that_the_config_does_not_declare(single, dtype, name):
    with edit_tensors(single) as tensors:
        tensors[DOWN] = tensors[DOWN].astype(dtype)
    with pytest.raises(ValueError, match=f"{DOWN} in .*safetensors is stored as {name}"):
        load_layer(single, 0, dtype=jnp.float32)


@pytest.mark.parametrize("end", [0, 4, 100, -1])
def test_cut_off_file(single, end):
    path = single / "model.safetensors"
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(ValueError, match=r"model\.safetensors .* is cut off"):
        load_layer(single, 0)


@pytest.mark.parametrize("name", [INDEX, *shards_of(DOWN)])
def test_git_lfs_pointer(sharded, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (sharded / name).write_text(pointer)
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer"):
        load_layer(sharded, 0)


def test_only_pickled_weights(single):
    (single / "model.safetensors").rename(single / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"never opens pickles such as pytorch_model\.bin"):
        load_layer(single, 0)


def test_shards_without_their_index(sharded):
    (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"nor {INDEX}. It holds .*model-00001"):
        load_layer(sharded, 0)


def test_missing_shard(sharded):
    (shard,) = shards_of(ROUTER)
    (sharded / shard).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {shard}, where .*{INDEX} puts"):
        load_layer(sharded, 0)


def test_index_that_names_the_wrong_shard(sharded):
    shard = min(shards_of("") - shards_of(ROUTER))
    with edit_json(sharded / INDEX) as index:
        index["weight_map"][ROUTER] = shard
    with pytest.raises(ValueError, match=f"{shard} lacks {ROUTER}, though"):
        load_layer(sharded, 0)


@pytest.mark.parametrize("weight_map", [None, [], {ROUTER: 1}])
def test_malformed_index(sharded, weight_map):
    with edit_json(sharded / INDEX) as index:
        index["weight_map"] = weight_map
    with pytest.raises(ValueError, match=f"{INDEX} must have a weight_map"):
        load_layer(sharded, 0)


@pytest.mark.parametrize("folder", ["../", "a/../../", "..\\", "{parent}/", "C:"])
def test_index_that_points_outside_its_folder(sharded, folder):
    shutil.copy(TINY / "original/model.safetensors", sharded.parent)
    with edit_json(sharded / INDEX) as index:
        index["weight_map"][ROUTER] = folder.format(parent=sharded.parent) + "model.safetensors"
    with pytest.raises(ValueError, match=f"{INDEX} points outside its folder"):
        load_layer(sharded, 0)


@pytest.mark.parametrize(
    ("package", "source"), [("safetensors", TINY / "original"), ("huggingface_hub", "owner/name")]
)
def test_missing_package(monkeypatch, package, source):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'needs {package} .*pip install "\.\[checkpoints\]"'):
        load_layer(source, 0)
