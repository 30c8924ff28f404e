"""Loading takes less than twice the layer's size in host memory."""

import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from .tiny import FAMILIES, TINY

# As few experts as any real family has, which makes one matrix the largest share of the layer.
EXPERTS, HIDDEN, WIDTH = 8, 4096, 7168
MEASURE = r"""
import re, sys, pathlib, jax, moe_jax

def resident(key):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(key + r":\s*(\d+)", status)[1])

jax.numpy.ones(1).block_until_ready()
before = resident("VmRSS")
layer = jax.block_until_ready(moe_jax.load_layer(sys.argv[1], 0))
print(resident("VmHWM") - before, sum(leaf.nbytes for leaf in jax.tree.leaves(layer)))
"""


def bfloat16(outputs, inputs):
    return {"weight": np.ones((outputs, inputs), jnp.bfloat16)}


def fp8(outputs, inputs):
    return {
        "weight": np.ones((outputs, inputs), jnp.float8_e4m3fn),
        "weight_scale_inv": np.ones((outputs // 128, inputs // 128), np.float32),
    }


def awq(outputs, inputs):
    return {
        "qweight": np.ones((inputs, outputs // 8), np.int32),
        "qzeros": np.ones((inputs // 128, outputs // 8), np.int32),
        "scales": np.ones((inputs // 128, outputs), np.float16),
    }


def nvfp4(outputs, inputs):
    return {
        "weight": np.ones((outputs, inputs // 2), np.uint8),
        "weight_scale": np.ones((outputs, inputs // 16), jnp.float8_e4m3fn),
        "weight_scale_2": np.ones((), np.float32),
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("members", "quantization"),
    [
        (bfloat16, None),
        (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        (awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}),
        (nvfp4, {"quant_algo": "NVFP4"}),
    ],
)
@pytest.mark.ci_sample("bfloat16-*", "awq-*")
def test_peak_memory(tmp_path, monkeypatch, members, quantization):
    monkeypatch.delenv("XLA_FLAGS")  # With the optimiser off, loading this much is slow.
    config = json.loads((FAMILIES / "mixtral/original/config.json").read_bytes())
    config.update(hidden_size=HIDDEN, intermediate_size=WIDTH, num_local_experts=EXPERTS)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization})
    )
    up, down = members(WIDTH, HIDDEN), members(HIDDEN, WIDTH)
    tensors = {"gate.weight": np.ones((EXPERTS, HIDDEN), np.float32)} | {
        f"experts.{expert}.{module}.{member}": tensor
        for expert in range(EXPERTS)
        for module, own in {"w1": up, "w3": up, "w2": down}.items()
        for member, tensor in own.items()
    }
    path = tmp_path / "model.safetensors"
    save_file({f"model.layers.0.block_sparse_moe.{name}": t for name, t in tensors.items()}, path)

    command = [sys.executable, "-c", MEASURE, tmp_path]
    peak, size = map(int, subprocess.check_output(command, cwd=TINY.parents[2]).split())
    path.unlink()
    print(f"{members.__name__}: {size / 1e6:.0f} MB layer, peak {peak / size:.2f} times that")
    assert peak < 2 * size
