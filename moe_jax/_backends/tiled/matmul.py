"""Grouped matmuls on the kernels, with weights in any format."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax._base.indexing import place, take
from moe_jax._quant.array import Matrix, QuantizedArray
from moe_jax._quant.format import WeightFormat, scheme_of
from moe_jax._quant.rounding import activation_codes
from moe_jax._quant.training import gradient_rounding
from pallas_kernels.contract import (
    DENSE,
    FP8_BLOCK,
    Coding,
    Kernels,
    Operands,
    Quantized,
    Rounding,
    Rows,
    Sorted,
    TileTable,
)

type Projections = Sequence[tuple[Matrix, jax.Array | None]]  # Each matrix, and its bias.


def per_row(routing_weights: jax.Array | None, routing: Sorted) -> jax.Array | None:
    """In sorted order, with zeros for padding."""
    if routing_weights is None:
        return None
    return place(routing_weights, routing.row_of_pair, len(routing.token_of_row))


def coding_of(w: Matrix) -> Coding:
    return scheme_of(w.format).coding if isinstance(w, QuantizedArray) else DENSE


def rounding_of(w: Matrix) -> Rounding | None:
    rounding = scheme_of(w.format).round_rows if isinstance(w, QuantizedArray) else None
    return rounding.rule if rounding else None


def fp8_rule(compute_format: WeightFormat | None) -> Rounding | None:
    """How the backward pass rounds, if it runs on the fp8 tensor cores."""
    rounding = compute_format and gradient_rounding(compute_format)
    return rounding.rule if rounding else None


def has_static_scale(w: Matrix) -> bool:
    return isinstance(w, QuantizedArray) and w.input_scale is not None


def as_operand(w: Matrix) -> Any:
    if not isinstance(w, QuantizedArray):
        return w
    return Quantized(w.codes, w.scales, w.zero_points, w.global_scale, coding_of(w), w.shape[1])


def rows_for(
    kernels: Kernels,
    w: Matrix,
    x: jax.Array,
    expert_of_row: jax.Array | None = None,
    only: jax.Array | None = None,
) -> Rows:
    """`x` as `w` multiplies it. A static scale needs `expert_of_row`; `only` lists live rows."""
    if isinstance(w, QuantizedArray) and w.input_scale is not None:
        assert expert_of_row is not None
        scales = take(w.input_scale, expert_of_row, fill=1)[:, None]
        padding = (0, 0), (0, -x.shape[1] % FP8_BLOCK)
        codes = activation_codes(jnp.pad(x, padding).astype(jnp.float32), scales)
        return Rows(codes.astype(w.codes.dtype), scales)
    rule = rounding_of(w)
    return Rows(x) if rule is None else kernels.quantize_rows(x, rule, only)


def weights_and_biases(projections: Projections) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    matrices, biases = zip(*projections, strict=True)
    return tuple(map(as_operand, matrices)), biases


def operands_of(table: TileTable, rows: Rows, projections: Projections, **fields: Any) -> Operands:
    weights, biases = weights_and_biases(projections)
    return Operands(rows.values, weights, table, biases, x_scales=rows.scales, **fields)
