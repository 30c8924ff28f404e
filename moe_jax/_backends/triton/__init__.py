"""The Triton kernels, for NVIDIA GPUs from Ampere on. Triton is imported only when it is needed."""

import functools
import importlib

import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends import xla
from moe_jax._backends.problem import Problem
from moe_jax._backends.tiled.backend import TiledBackend
from moe_jax._base.device import current_device
from moe_jax._base.precision import allows_tf32
from pallas_kernels.contract import Kernels

_MIN_CAPABILITY = 80  # Older cards have no bfloat16 and no asynchronous copies.


class Triton(TiledBackend):
    name = "triton"
    dtypes = "bfloat16", "float16", "float32"
    route = staticmethod(xla.route)  # There is no gating kernel.

    def obstacle(self, problem: Problem) -> str | None:
        device = current_device()
        if device.gpu is None or device.gpu.capability < _MIN_CAPABILITY:
            wanted = "an NVIDIA GPU from compute capability 8.0 on"
            return f"the kernels need {wanted}, not {device.name}"
        return _import_failure() or super().obstacle(problem)

    def kernels(self, dtype: DTypeLike) -> Kernels:
        """The precision is read here, so that a backward pass has that of its forward pass."""
        from moe_jax._backends.triton.kernels import kernels_for

        is_exact = dtype == jnp.float32 and not allows_tf32()
        return kernels_for(current_device().gpu, "tf32x3" if is_exact else "tf32")


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("moe_jax._backends.triton.kernels")
    except ImportError as error:
        return (
            f"the kernels need jax-triton ({error}): "
            "pip install 'moe-jax[cuda13]', or 'moe-jax[cuda12]' for CUDA 12"
        )
    return None
