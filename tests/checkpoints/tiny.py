"""The checkpoints that the make_tiny_*.py scripts write, and ways to alter copies of them."""

import contextlib
import functools
import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx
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


def tensors_of(folder):
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"]).copy()
        for path in folder.glob("*.safetensors")
        for name, entry in deserialize(path.read_bytes())
    }


@contextlib.contextmanager
def edit_tensors(folder):
    yield (tensors := tensors_of(folder))
    save_file(tensors, folder / "model.safetensors")


def differing_tensors(folder, other):
    """The names of those that are not the same in every bit."""
    first, second = (
        {name: (t.dtype, t.shape, t.tobytes()) for name, t in tensors_of(each).items()}
        for each in (folder, other)
    )
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def assert_same_layers(first, second):
    arrays = [jax.tree.leaves(nnx.state(layer)) for layer in (first, second)]
    for one, other in zip(*arrays, strict=True):
        np.testing.assert_array_equal(np.asarray(one), np.asarray(other), strict=True)


def edit_settings(folder, changes):
    """Changes config.json. A dot in a key steps into an object."""
    with edit_json(folder / "config.json") as config:
        for path, value in changes.items():
            *sections, key = path.split(".")
            functools.reduce(dict.__getitem__, sections, config)[key] = value
