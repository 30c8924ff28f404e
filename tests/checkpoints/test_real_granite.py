"""Every MoE block of a real model, on its real activations, against transformers."""

import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax._checkpoints import load_layer

from .tiny import relative_error

REPO_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"


def record(output):
    python = os.environ.get("MOE_JAX_TORCH_PYTHON", sys.executable)
    probe = subprocess.run([python, "-c", "import torch, transformers"], capture_output=True)
    if probe.returncode:
        pytest.fail(
            f"{python} cannot import torch and transformers. Install them, or set "
            f"MOE_JAX_TORCH_PYTHON to an interpreter that has them.\n{probe.stderr.decode()}",
            pytrace=False,
        )
    script = Path(__file__).with_name("record_granite.py")
    subprocess.run([python, script, REPO_ID, output], check=True)
    with np.load(output) as recorded:
        return recorded["x"], recorded["y"]


@pytest.mark.slow
@pytest.mark.network
def test_every_block_matches_transformers(tmp_path):
    inputs, outputs = record(tmp_path / "recorded.npz")
    assert len(inputs) == 24
    errors = np.zeros(len(inputs))
    for layer, (x, y) in enumerate(zip(inputs, outputs, strict=True)):
        actual = np.asarray(load_layer(REPO_ID, layer=layer, dtype=jnp.float32)(x))
        # Token by token, or the few tokens with huge activations would hide all the others.
        errors[layer] = np.max(list(map(relative_error, actual, y)))
        print(f"layer {layer}: {relative_error(actual, y):.1e}, worst token {errors[layer]:.1e}")
    assert errors.max() < 1e-4
