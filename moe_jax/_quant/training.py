"""Training in a format: float matrices are rounded in each call. See docs/training.md."""

import jax
from jax import lax

from moe_jax._quant.array import QuantizedArray, map_matrices, quantize_matrix
from moe_jax._quant.format import WeightFormat, scheme_of
from moe_jax._quant.rounding import RowRounding
from pallas_kernels.contract import FP8_BLOCK


def rounded_stack(w: jax.Array, compute_format: WeightFormat) -> QuantizedArray:
    """What `quantize` makes of matrices [..., K, N]. It has no gradient."""
    w = lax.stop_gradient(w)
    return map_matrices(lambda one: quantize_matrix(one, compute_format), w, w.shape[:-2])


def gradient_rounding(compute_format: WeightFormat) -> RowRounding | None:
    """How the backward pass rounds its matmuls' operands, if it does."""
    return scheme_of(compute_format).round_rows if compute_format.name == "fp8_block" else None


def check_compute_format(compute_format: WeightFormat, hidden: int, intermediate: int) -> None:
    """Raises unless experts of these sizes can be trained in the format."""
    if compute_format.input_scale:
        raise ValueError(
            "compute_format takes its scales from the current values, so it cannot have static "
            "input scales."
        )
    if gradient_rounding(compute_format) and (hidden % FP8_BLOCK or intermediate % FP8_BLOCK):
        raise ValueError(
            f"compute_format={compute_format.name!r} needs the experts' hidden and intermediate "
            f"sizes to be multiples of {FP8_BLOCK}, but they are {hidden} and {intermediate}."
        )
