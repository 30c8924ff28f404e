"""The checkpoints that make_tiny_granite.py writes, and ways to alter copies of them."""

import contextlib
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

TINY = Path(__file__).with_name("tiny_granite")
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
    tensors = {name: t.copy() for name, t in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors")
