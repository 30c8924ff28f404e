"""The Triton kernels, for NVIDIA GPUs from Ampere on. Triton is imported only when it is needed."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import moe_triton
from moe_jax._backends import xla
from moe_jax._backends.problem import Problem
from moe_jax._backends.tiled import Kernels, Stages, shared_obstacle
from moe_jax._device import current_device

# The settings of `jax.default_matmul_precision` that let XLA round float32 operands to TF32.
_ALLOW_TF32 = None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32"


def obstacle(problem: Problem) -> str | None:
    device = current_device()
    if device.card is None or device.card.capability < moe_triton.MIN_CAPABILITY:
        return f"the kernels need an NVIDIA GPU from compute capability 8.0 on, not {device.name}"
    return shared_obstacle(problem, ("bfloat16", "float16", "float32")) or _import_failure()


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("moe_triton.kernels")
    except ImportError as error:
        return (
            f"the kernels need jax-triton ({error}): "
            "pip install 'moe-jax[cuda13]', or 'moe-jax[cuda12]' for CUDA 12"
        )
    return None


def current_kernels(dtype: DTypeLike) -> Kernels:
    """The precision is read here, so that a backward pass has that of its forward pass."""
    is_exact = dtype == jnp.float32 and jax.default_matmul_precision.value not in _ALLOW_TF32
    return _kernels_on(current_device().card, "tf32x3" if is_exact else "tf32")


@functools.cache
def _kernels_on(gpu: moe_triton.Card, precision: str) -> Kernels:
    from moe_triton import kernels

    def multiplying(function: Any) -> Any:
        return functools.partial(function, gpu=gpu, precision=precision)

    return Kernels(
        backend="triton",
        gpu=gpu,
        fused_roundings=(),
        takes_one_token=False,
        sort_by_expert=functools.partial(kernels.sort_by_expert, gpu=gpu),
        quantize_rows=functools.partial(kernels.quantize_rows, gpu=gpu),
        tiled_matmul=multiplying(kernels.tiled_matmul),
        combine=functools.partial(kernels.combine, gpu=gpu),
        matmul_and_save=multiplying(kernels.matmul_and_save),
        activation_gradient=multiplying(kernels.activation_gradient),
        weight_gradient=multiplying(kernels.weight_gradient),
    )


_stages = Stages(current_kernels)
apply_experts, grouped_matmul = _stages.apply_experts, _stages.grouped_matmul
job_of, run = _stages.job_of, _stages.run
route = xla.route  # There is no gating kernel.
