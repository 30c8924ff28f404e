"""Pallas Mosaic GPU kernels for Hopper: arrays and a tactic in, arrays out.

These are the private building blocks of `moe_jax`'s `hopper` back end. The other back ends share
their tile table, operands and codings. They trust their caller to check shapes and dtypes, and may
change between releases.
"""

from pallas_kernels.combine import combine
from pallas_kernels.common import Gpu
from pallas_kernels.gating import top_k_gating
from pallas_kernels.launch import interpret
from pallas_kernels.matmul.activation_gradient import ActivationGradient, activation_gradient
from pallas_kernels.matmul.choices import Choices
from pallas_kernels.matmul.heuristic import choose_tactic
from pallas_kernels.matmul.kernel import matmul_and_save, tiled_matmul
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.tactic import CHUNK, Form, Tactic
from pallas_kernels.matmul.weight_gradient import weight_gradient
from pallas_kernels.matmul.weights import DENSE, FP8_BLOCK, Coding, Quantized, Transposed
from pallas_kernels.quantize import quantize_rows
from pallas_kernels.rounding import Rounding, Rows
from pallas_kernels.sort import MAX_EXPERTS, sort_by_expert
from pallas_kernels.tiles import (
    OneToken,
    Sorted,
    TileTable,
    busy_expert_rows,
    likely_row_tiles,
    members_of_tiles,
    owners,
    table_from_sizes,
    tiles_of_experts,
)
from pallas_kernels.varying import vary_like

__all__ = [
    "CHUNK",
    "DENSE",
    "FP8_BLOCK",
    "MAX_EXPERTS",
    "ActivationGradient",
    "Choices",
    "Coding",
    "Form",
    "Gpu",
    "OneToken",
    "Operands",
    "Quantized",
    "Rounding",
    "Rows",
    "Sorted",
    "Tactic",
    "TileTable",
    "Transposed",
    "activation_gradient",
    "busy_expert_rows",
    "choose_tactic",
    "combine",
    "interpret",
    "likely_row_tiles",
    "matmul_and_save",
    "members_of_tiles",
    "owners",
    "quantize_rows",
    "sort_by_expert",
    "table_from_sizes",
    "tiled_matmul",
    "tiles_of_experts",
    "top_k_gating",
    "vary_like",
    "weight_gradient",
]
