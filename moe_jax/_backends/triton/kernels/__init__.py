"""The twins of `pallas_kernels.hopper`'s kernels, for any NVIDIA GPU from Ampere on."""

import functools
from typing import Any

from moe_jax._backends.triton.kernels import compat  # noqa: F401  First, to check Triton's version.
from moe_jax._backends.triton.kernels.activation_gradient import activation_gradient
from moe_jax._backends.triton.kernels.combine import combine
from moe_jax._backends.triton.kernels.decode import DECODERS
from moe_jax._backends.triton.kernels.matmul import matmul_and_save, tiled_matmul
from moe_jax._backends.triton.kernels.quantize import quantize_rows
from moe_jax._backends.triton.kernels.sort import sort_by_expert
from moe_jax._backends.triton.kernels.weight_gradient import weight_gradient
from moe_jax._backends.triton.tactics import TritonChoices
from pallas_kernels.contract import Gpu, Kernels


@functools.cache
def kernels_for(gpu: Gpu, precision: str) -> Kernels:
    """`precision` is for float32 operands, as `tl.dot` names it."""

    def multiplying(function: Any) -> Any:
        return functools.partial(function, gpu=gpu, precision=precision)

    return Kernels(
        gpu=gpu,
        choices=TritonChoices,
        decoders=DECODERS,
        fused_roundings=(),
        takes_one_token=False,
        training_step=1,
        sort_by_expert=functools.partial(sort_by_expert, gpu=gpu),
        quantize_rows=functools.partial(quantize_rows, gpu=gpu),
        tiled_matmul=multiplying(tiled_matmul),
        combine=functools.partial(combine, gpu=gpu),
        matmul_and_save=multiplying(matmul_and_save),
        activation_gradient=multiplying(activation_gradient),
        weight_gradient=multiplying(weight_gradient),
    )
