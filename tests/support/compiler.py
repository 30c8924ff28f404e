"""Compiles a JAX function to machine code for an H100 that is absent. Nothing runs.

Needs JAX's CUDA wheels but no driver. Not thread-safe: Mosaic's dumps are set in the environment.
"""

import contextlib
import dataclasses
import hashlib
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core
from jaxlib.mlir import ir

from tests.support.targets import H100, assume_h100

# XLA's defaults, which conftest.py lowers for the CPU's sake.
_FULLY_OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
_TARGET = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    gpu_device_info {{
      cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
      core_count: {H100.sms}
      clock_rate_ghz: 1.98
      fpus_per_core: 128
      device_memory_size: {79 * 2**30}
      memory_bandwidth: {3352 * 10**9}
      l2_cache_size: {H100.l2_bytes}
      shared_memory_per_block: {48 * 1024}
      shared_memory_per_block_optin: {H100.smem_bytes}
      shared_memory_per_core: {H100.smem_bytes + 1024}
      registers_per_block_limit: {2**16}
      registers_per_core_limit: {2**16}
      threads_per_warp: 32
      threads_per_block_limit: 1024
      threads_per_core_limit: 2048
      block_dim_limit_x: {2**31 - 1}
      block_dim_limit_y: {2**16 - 1}
      block_dim_limit_z: {2**16 - 1}
    }}"""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What ptxas said about one Mosaic GPU kernel."""

    name: str
    spill_bytes: int
    warnings: list[str]  # Such as serialised wgmma, or an ignored setmaxnreg.
    ptx: str = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Report:
    kernels: list[Kernel]
    scratch_bytes: int
    hlo: str = dataclasses.field(repr=False)


def absent_h100s(count=1):
    if sys.platform != "linux":
        pytest.skip("JAX's CUDA wheels exist only for Linux")
    shape = f"1x{-(-count // 8)}x{min(count, 8)}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology=shape
    ).devices


def compile_for_h100(function, *args, axis_type=None, is_sharded=False):
    """`args` are pytrees of arrays or `jax.ShapeDtypeStruct`s. `axis_type` puts them on a mesh.

    With `is_sharded`, they are already on a mesh of `absent_h100s`.
    """
    (device,) = absent_h100s()
    sharding = jax.sharding.SingleDeviceSharding(device)
    if axis_type is not None:
        sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("x",), (axis_type,)), jax.P())
    shapes = (
        args
        if is_sharded
        else jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    )
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "MOSAIC_GPU_DUMP_TO": folder,
            # Prefer the wheel's ptxas, whose version is locked, to the system's.
            "PATH": os.pathsep.join([str(Path(mosaic_core.cuda_root, "bin")), *os.get_exec_path()]),
        }
        with mock.patch.dict(os.environ, environment), assume_h100(), _never_stored():
            # The lambda is new each time, so no cached executable can answer.
            traced = jax.jit(lambda *xs: function(*xs)).trace(*shapes)
            with jax.default_device(device):
                lowered = traced.lower(lowering_platforms=("cuda",))
            _salt_kernel_hashes(lowered)
            compiled = lowered.compile(_FULLY_OPTIMISED)
        kernels = [_read_kernel(log) for log in sorted(Path(folder).glob("*.ptxas"))]
    return Report(kernels, compiled.memory_analysis().temp_size_in_bytes, compiled.as_text())


def spec(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_clean(report, *names):
    assert sorted(kernel.name for kernel in report.kernels) == sorted(f"moe_{n}" for n in names)
    for kernel in report.kernels:
        assert (kernel.spill_bytes, kernel.warnings) == (0, []), kernel.name
        # ptxas may move a read-only load above the wait for the kernel that writes its data.
        assert "ld.global.nc" not in kernel.ptx


@contextlib.contextmanager
def _never_stored():
    """Keeps a program out of JAX's persistent cache, so that every run really compiles it."""
    option = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, option)
    jax.config.update(option, math.inf)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _salt_kernel_hashes(lowered):
    """Defeats Mosaic's in-process cache, a hit in which leaves no report from ptxas."""
    salt, key = os.urandom(16), "mhlo.backend_config"

    def visit(op):
        if key in op.attributes and isinstance(config := op.attributes[key], ir.DictAttr):
            fields = {config[i].name: config[i].attr for i in range(len(config))}
            if "kernel_hash" in fields:
                old = ir.StringAttr(fields["kernel_hash"]).value_bytes
                fields["kernel_hash"] = ir.StringAttr.get(hashlib.sha256(salt + old).digest())
                op.attributes[key] = ir.DictAttr.get(fields)
        return ir.WalkResult.ADVANCE

    module = lowered.compiler_ir("stablehlo")
    with module.context:
        module.operation.walk(visit)


def _read_kernel(log_path):
    log = log_path.read_text()
    spills = re.findall(r"(\d+) bytes spill", log)
    assert spills, f"ptxas's report has changed its form:\n{log}"
    return Kernel(
        name=re.search(r"entry function '(\w+?)_mosaic_gpu", log)[1],
        spill_bytes=sum(map(int, spills)),
        warnings=re.findall(r".*(?:\bwarning\b|Performance Loss).*", log),
        ptx=log_path.with_suffix(".ptx").read_text(),
    )
