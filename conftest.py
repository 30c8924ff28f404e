"""Settings that must be made before JAX starts, for the tests and the doctests."""

import os
from pathlib import Path

import pytest

if not (Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()):  # The second is WSL's.
    # With no driver, the CUDA plugin loads only if it is not asked for a device.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the card.
# Tuning and compiling XLA's own matmuls would outlast the tests.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")

import jax

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")  # No TF32 in float32 checks.


def pytest_collection_modifyitems(items):
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an H100 or H200"))
