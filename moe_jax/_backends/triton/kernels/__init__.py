"""The twins of `pallas_kernels.hopper`'s kernels, for any NVIDIA GPU from Ampere on."""

import functools
from typing import Any

from moe_jax._backends.triton.kernels import compat  # noqa: F401  First, to check Triton's version.
from moe_jax._backends.triton.kernels.activation_gradient import activation_gradient
from moe_jax._backends.triton.kernels.combine import combine
from moe_jax._backends.triton.kernels.decode import DECODERS
from moe_jax._backends.triton.kernels.fp8_training import (
    fp8_activation_gradient,
    round_columns,
    round_weights,
)
from moe_jax._backends.triton.kernels.matmul import matmul_and_save, tiled_matmul
from moe_jax._backends.triton.kernels.quantize import quantize_rows
from moe_jax._backends.triton.kernels.sort import sort_by_expert
from moe_jax._backends.triton.kernels.weight_gradient import fp8_weight_gradient, weight_gradient
from moe_jax._backends.triton.tactics import TritonChoices, TritonTactic
from pallas_kernels.contract import Gpu, Kernels


@functools.cache
def kernels_for(gpu: Gpu, precision: str) -> Kernels:
    """`precision` is for float32 operands, as `tl.dot` names it."""

    def multiplying(function: Any) -> Any:
        def call(*arguments: Any, tactic: TritonTactic, **options: Any) -> Any:
            tactic = tactic if precision == "tf32" else tactic.for_three_products
            return function(*arguments, tactic=tactic, gpu=gpu, precision=precision, **options)

        return call

    return Kernels(
        gpu=gpu,
        choices=TritonChoices,
        decoders=DECODERS,
        fused_roundings=(),
        takes_one_token=False,
        takes_shared=False,
        training_step=1,
        sort_by_expert=functools.partial(sort_by_expert, gpu=gpu),
        quantize_rows=functools.partial(quantize_rows, gpu=gpu),
        tiled_matmul=multiplying(tiled_matmul),
        combine=functools.partial(combine, gpu=gpu),
        matmul_and_save=multiplying(matmul_and_save),
        activation_gradient=multiplying(activation_gradient),
        weight_gradient=multiplying(weight_gradient),
        round_weights=functools.partial(round_weights, gpu=gpu),
        round_columns=functools.partial(round_columns, gpu=gpu),
        fp8_activation_gradient=functools.partial(fp8_activation_gradient, gpu=gpu),
        fp8_weight_gradient=functools.partial(fp8_weight_gradient, gpu=gpu),
    )
