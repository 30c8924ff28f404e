"""The checkpoints that the make_tiny_*.py scripts write, and ways to alter copies of them."""

import contextlib
import functools
import json
from pathlib import Path

import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from moe_jax._checkpoints.tensors import DTYPES

TINY = Path(__file__).with_name("tiny_granite")
FAMILIES = TINY.with_name("tiny_families")
QUANTIZED = TINY.with_name("tiny_quantized")
INDEX = "model.safetensors.index.json"
ROUTER = "model.layers.0.block_sparse_moe.router.layer.weight"
DOWN = "model.layers.0.block_sparse_moe.output_linear.weight"


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def assert_matches_transformers(module, layer, hidden_act="silu"):
    with np.load(TINY / "expected.npz") as expected:
        assert relative_error(module(expected["x"]), expected[hidden_act][layer]) < 1e-5


def shards_of(prefix):
    """The files of the sharded checkpoint that hold tensors with this prefix."""
    shards = json.loads((TINY / "sharded" / INDEX).read_bytes())["weight_map"]
    return {shard for name, shard in shards.items() if name.startswith(prefix)}


@contextlib.contextmanager
def edit_json(path):
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def edit_tensors(folder):
    dtypes = DTYPES | {"I64": np.int64}
    tensors = {
        name: np.frombuffer(entry["data"], dtypes[entry["dtype"]]).reshape(entry["shape"]).copy()
        for name, entry in deserialize((folder / "model.safetensors").read_bytes())
    }
    yield tensors
    save_file(tensors, folder / "model.safetensors")


def edit_settings(folder, changes):
    """Changes config.json. A dot in a key steps into an object."""
    with edit_json(folder / "config.json") as config:
        for path, value in changes.items():
            *sections, key = path.split(".")
            functools.reduce(dict.__getitem__, sections, config)[key] = value
