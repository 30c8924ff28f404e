"""The Granite model in examples/ is transformers' model, at a tiny size."""

import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from examples.granite.model import Granite

from .tiny import TINY, relative_error

FOLDER = TINY / "whole"
with np.load(FOLDER / "expected.npz") as recorded:
    PROMPT, TOKENS, LOGITS = (recorded[name] for name in ("prompt", "tokens", "logits"))


@pytest.fixture
def model():
    return Granite(FOLDER, jnp.float32)


def test_logits(model):
    logits, _ = model(TOKENS, model.empty_caches(len(TOKENS)))
    assert relative_error(logits, LOGITS) < 1e-5


def test_greedy_tokens_up_to_the_end_of_the_turn(model):
    answer = TOKENS[len(PROMPT) :].tolist()
    assert list(model.generate(PROMPT.tolist(), len(answer))) == answer
    model.end_token = next(token for token in answer if token != answer[0])
    assert (
        list(model.generate(PROMPT.tolist(), len(answer)))
        == answer[: answer.index(model.end_token)]
    )


@pytest.mark.slow
def test_quantised_experts():
    model = Granite(FOLDER, jnp.float32, "int8")
    logits, _ = model(TOKENS, model.empty_caches(len(TOKENS)))
    assert 1e-4 < relative_error(logits, LOGITS) < 0.05
    for index, block in enumerate(model.blocks):
        plain = moe_jax.load_layer(FOLDER, index, dtype=jnp.float32)
        block.moe = moe_jax.dequantize(moe_jax.quantize(plain, "int8"))
    expected, _ = model(TOKENS, model.empty_caches(len(TOKENS)))
    assert relative_error(logits, np.asarray(expected)) < 1e-5
