"""The kernels, under the names of their twins in `pallas_kernels`. Importing this imports Triton.

They trust their caller to check shapes and dtypes.
"""

from moe_triton.kernels import compat  # noqa: F401  First, since it checks Triton's version.
from moe_triton.kernels.activation_gradient import activation_gradient
from moe_triton.kernels.combine import combine
from moe_triton.kernels.matmul import matmul_and_save, tiled_matmul
from moe_triton.kernels.quantize import quantize_rows
from moe_triton.kernels.sort import sort_by_expert
from moe_triton.kernels.weight_gradient import weight_gradient

__all__ = [
    "activation_gradient",
    "combine",
    "matmul_and_save",
    "quantize_rows",
    "sort_by_expert",
    "tiled_matmul",
    "weight_gradient",
]
