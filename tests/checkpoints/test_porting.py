"""The guide to swapping the layer in is right."""

import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests.support.docs import run_examples

from .tiny import QUANTIZED, relative_error

pytestmark = pytest.mark.slow


def test_the_examples_run():
    namespace = run_examples("docs/porting.md")
    x, block = namespace["x"], namespace["block"]
    assert relative_error(x + block.moe(x), namespace["y"]) < 1e-6


@pytest.mark.parametrize("name", ["modelopt_fp8", "modelopt_nvfp4"])
def test_a_loaded_layer_runs_in_linen(name):
    layer = moe_jax.load_layer(QUANTIZED / name, 0)
    kinds = {"params": nnx.Param, "quantized": moe_jax.Frozen}
    variables = {key: nnx.to_pure_dict(nnx.state(layer, kind)) for key, kind in kinds.items()}
    module = moe_jax.linen.MoE(64, 96, 3, 2, weight_format=layer.weight_format)
    x = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    np.testing.assert_array_equal(module.apply(variables, x), layer(x))
