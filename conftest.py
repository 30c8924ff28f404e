"""Settings that must be made before JAX starts, for the tests and the doctests."""

import gc
import os
from pathlib import Path

import pytest

# Tuning and compiling XLA's own matmuls would outlast the tests.
_xla_flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
if not (Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()):  # The second is WSL's.
    # With no driver, the CUDA plugin loads only if it is not asked for a device.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # LLVM's optimiser would take half of the tests' time, on programs that run once.
    _xla_flags += " --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the card.
os.environ.setdefault("XLA_FLAGS", _xla_flags)
os.environ["MOE_JAX_TUNING"] = "off"  # Or the developer's own table would choose the tactics.
gc.set_threshold(20_000, 20, 20)  # Tracing makes many objects, and little garbage.

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")  # No TF32 in float32 checks.


def pytest_collection_modifyitems(items):
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an H100 or H200"))
