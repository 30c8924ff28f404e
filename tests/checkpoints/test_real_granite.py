"""A real model against transformers: every MoE block on its real activations, and an answer."""

import importlib
import json
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax._checkpoints import load_layer
from tests.support.processes import launch, outputs_of, torch_python

from .tiny import relative_error

REPO_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Why is the sky blue?"
GENERATE = """
import json, sys
from pathlib import Path
from examples.granite.model import Granite
print(list(Granite(Path(sys.argv[1]), "float32").generate(json.loads(sys.argv[2]), 64)))
"""

pytestmark = [pytest.mark.slow, pytest.mark.network]


@pytest.fixture(scope="module")
def example():
    """Imported late, so that the other tests can be collected without the `examples` extra."""
    return importlib.import_module("examples.granite.answer")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, example):
    output = tmp_path_factory.mktemp("granite") / "recorded.npz"
    python, script = torch_python(), Path(__file__).with_name("record_granite.py")
    subprocess.run([python, script, REPO_ID, example.SYSTEM_PROMPT, PROMPT, output], check=True)
    with np.load(output) as arrays:
        return dict(arrays)


def test_the_example_gives_the_same_greedy_tokens(recorded, example):
    folder, tokenizer = example.download()
    conversation = tokenizer.encode(example.chat(PROMPT)).ids
    assert conversation == recorded["conversation"].tolist()
    # In this process XLA's optimiser is off, and each token would take four times as long.
    ((output, _),) = outputs_of([launch("-c", GENERATE, folder, conversation, XLA_FLAGS="")])
    answer = json.loads(output)
    print(f"{len(answer)} tokens: {tokenizer.decode(answer)}")
    assert answer == recorded["answer"].tolist()


def test_every_block_matches_transformers(recorded):
    inputs, outputs = recorded["x"], recorded["y"]
    assert len(inputs) == 24
    errors = np.zeros(len(inputs))
    for layer, (x, y) in enumerate(zip(inputs, outputs, strict=True)):
        actual = np.asarray(load_layer(REPO_ID, layer=layer, dtype=jnp.float32)(x))
        # Token by token, or the few tokens with huge activations would hide all the others.
        errors[layer] = np.max(list(map(relative_error, actual, y)))
        print(f"layer {layer}: {relative_error(actual, y):.1e}, worst token {errors[layer]:.1e}")
    assert errors.max() < 1e-4
