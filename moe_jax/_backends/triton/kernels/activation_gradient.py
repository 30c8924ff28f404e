"""Brings the output's gradient back through the down projection, and on through the activation."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.formula import evaluate, trace_with_slopes
from moe_jax._backends.triton.kernels.indices import both, cut, in_matrix, is_below
from moe_jax._backends.triton.kernels.launch import kernel
from moe_jax._backends.triton.kernels.loop import multiply
from moe_jax._backends.triton.kernels.operands import launch_matmul
from moe_jax._backends.triton.kernels.tile import Tile, find_tile, place_of_block
from moe_jax._backends.triton.tactics import TritonTactic
from pallas_kernels.contract import ActivationGradient, Elementwise, Gpu, Operands, shaped

# Columns that the epilogue takes at a time: a whole tile would spill registers.
_PIECE = tl.constexpr(32)


@functools.partial(
    jax.jit, static_argnames=("tactic", "gpu", "precision", "activation", "sums_columns")
)
def activation_gradient(
    operands: Operands,
    *,
    tactic: TritonTactic,
    gpu: Gpu,
    precision: str,
    activation: Elementwise,
    sums_columns: bool = False,
) -> ActivationGradient:
    """Uses `operands.saved` and `operands.row_scales`. Padding rows' gradients are zero."""
    del sums_columns  # It leaves that to XLA.
    rows, columns = operands.output_shape(tactic.tile_rows)
    like_saved = shaped((rows, columns), operands.x.dtype)
    dots = shaped((rows, triton.cdiv(columns, tactic.tile_columns)), jnp.float32)
    of_scales, scaled_activation, *of_arguments = launch_matmul(
        _activation_gradient,
        operands,
        {"saved": operands.saved} | ({} if len(operands.saved) == 2 else {"of_second": None}),
        (dots, like_saved, *(like_saved for _ in operands.saved)),
        tactic=tactic,
        gpu=gpu,
        precision=precision,
        name="moe_activation_gradient",
        formula=trace_with_slopes(activation, len(operands.saved)),
    )
    return ActivationGradient(tuple(of_arguments), scaled_activation, of_scales)


@kernel
def _activation_gradient(
    terms: tl.tuple,
    adapters: "tl.tuple | None",
    table: tl.tuple,
    gather: tl.tensor,
    row_scales: "tl.tensor | None",
    saved: tl.tuple,
    of_scales: tl.tensor,
    scaled_activation: tl.tensor,
    of_first: tl.tensor,
    of_second: "tl.tensor | None",
    label: tl.constexpr,
    static: tl.constexpr,
    formula: tl.constexpr,
) -> None:
    row_tile, column_tile = place_of_block(static)
    live_tiles = table[0]
    if row_tile >= tl.load(live_tiles):
        return
    tile = find_tile(row_tile, column_tile, table, gather, None, static)
    pieces = cut(multiply(terms, adapters, tile, static)[0], _PIECE)

    width: tl.constexpr = pieces[0].shape[1]
    columns, dots = tile.first_column + tl.arange(0, width), tl.zeros(tile.rows.shape, tl.float32)
    arguments = _load_saved(saved, tile, columns, static)
    for i in tl.static_range(len(pieces)):
        results = evaluate(formula, arguments)
        if i + 1 < len(pieces):  # Before the stores, to overlap them.
            arguments = _load_saved(saved, tile, columns + width, static)
        gradient, value = pieces[i], results[0]
        is_column = is_below(columns, static.columns, static.tile_columns)[None, :]
        dots += tl.sum(tl.where(is_column, gradient * value, 0.0), 1)
        if row_scales is not None:
            scales = tl.load(row_scales + tile.rows)[:, None]
            gradient, value = gradient * scales, value * scales
        offsets = in_matrix(tile.rows, columns, static.columns)
        tl.store(scaled_activation + offsets, value, is_column)
        tl.store(of_first + offsets, gradient * results[1], is_column)
        if of_second is not None:
            tl.store(of_second + offsets, gradient * results[2], is_column)
        columns += width
    across: tl.constexpr = (static.columns + static.tile_columns - 1) // static.tile_columns
    tl.store(of_scales + tile.rows.to(tl.int64) * across + column_tile, dots)


@triton.jit
def _load_saved(saved: tl.tuple, tile: Tile, columns: tl.tensor, static: tl.constexpr) -> tl.tuple:
    offsets = in_matrix(tile.rows, columns, static.columns)
    is_inside = both(tile.is_row, is_below(columns, static.columns, static.tile_columns))
    arguments: tl.tuple = ()
    for i in tl.static_range(len(saved)):
        arguments = arguments + (tl.load(saved[i] + offsets, is_inside, 0.0).to(tl.float32),)
    return arguments
