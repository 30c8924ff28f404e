"""A second real model, with 128 experts, biases and a clamp, against transformers."""

import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import list_moe_layers, load_layer
from tests.support.processes import torch_python

from .tiny import relative_error

REPO_ID = "openai/privacy-filter"


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.exhaustive
def test_every_block_matches_transformers(tmp_path):
    script, output = Path(__file__).with_name("record_privacy_filter.py"), tmp_path / "recorded.npz"
    subprocess.run([torch_python(), script, REPO_ID, output], check=True)
    recorded, run = dict(np.load(output)), jax.jit(lambda layer, x: layer(x))
    assert list_moe_layers(REPO_ID) == list(range(8))
    for layer, x, y in zip(range(8), recorded["x"], recorded["y"], strict=True):
        actual = np.asarray(run(load_layer(REPO_ID, layer, dtype=jnp.float32), x))
        worst = max(map(relative_error, actual, y))
        print(f"layer {layer}, {len(x)} tokens: worst token {worst:.1e}")
        assert worst < 1e-4
