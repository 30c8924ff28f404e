"""Pallas Mosaic GPU kernels for H100 and H200: arrays and a tactic in, arrays out."""

import functools

from pallas_kernels.contract import WIDTH_STEP, Gpu, Kernels
from pallas_kernels.hopper.combine import combine
from pallas_kernels.hopper.fp8_blocks import fp8_activation_gradient, round_columns, round_weights
from pallas_kernels.hopper.matmul.activation_gradient import activation_gradient
from pallas_kernels.hopper.matmul.choices import HopperChoices
from pallas_kernels.hopper.matmul.decode import DECODERS
from pallas_kernels.hopper.matmul.kernel import matmul_and_save, tiled_matmul
from pallas_kernels.hopper.matmul.weight_gradient import fp8_weight_gradient, weight_gradient
from pallas_kernels.hopper.quantize import quantize_rows
from pallas_kernels.hopper.sort import sort_by_expert


@functools.cache
def kernels_for(gpu: Gpu) -> Kernels:
    return Kernels(
        gpu=gpu,
        choices=HopperChoices,
        decoders=DECODERS,
        fused_roundings=("block", "block_up", "mx"),
        takes_one_token=True,
        takes_shared=True,
        training_step=WIDTH_STEP,
        sort_by_expert=functools.partial(sort_by_expert, gpu=gpu),
        quantize_rows=quantize_rows,
        tiled_matmul=functools.partial(tiled_matmul, gpu=gpu),
        combine=combine,
        matmul_and_save=functools.partial(matmul_and_save, gpu=gpu),
        activation_gradient=functools.partial(activation_gradient, gpu=gpu),
        weight_gradient=functools.partial(weight_gradient, gpu=gpu),
        round_weights=round_weights,
        round_columns=round_columns,
        fp8_activation_gradient=fp8_activation_gradient,
        fp8_weight_gradient=functools.partial(fp8_weight_gradient, gpu=gpu),
    )
