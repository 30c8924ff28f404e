"""The grouped matmul, with the gather ahead of it and the activation after it fused in."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from moe_jax._backends.triton.kernels.formula import evaluate, trace
from moe_jax._backends.triton.kernels.indices import both, cut, in_matrix, is_below
from moe_jax._backends.triton.kernels.launch import kernel
from moe_jax._backends.triton.kernels.loop import multiply
from moe_jax._backends.triton.kernels.operands import launch_matmul
from moe_jax._backends.triton.kernels.tile import Tile, find_tile, place_of_block
from moe_jax._backends.triton.tactics import TritonTactic
from pallas_kernels.contract import Elementwise, Gpu, Operands, Rows, shaped

_PIECE = tl.constexpr(32)  # Columns.


@functools.partial(
    jax.jit, static_argnames=("tactic", "gpu", "precision", "activation", "dtype", "name")
)
def tiled_matmul(
    operands: Operands,
    *,
    tactic: TritonTactic,
    gpu: Gpu,
    precision: str,
    activation: Elementwise | None = None,
    dtype: DTypeLike | None = None,
    name: str = "moe_matmul",
) -> Rows:
    """Returns `activation(*(rows @ w[expert] + bias[expert] for each matrix w))` for every tile.

    Dense weights are widened to `x`'s dtype, unless both have 8 bits. By default the result has
    that dtype. Its padding rows are undefined.
    `precision` is for float32 operands, as `tl.dot` names it.
    """

    def epilogue(*products: jax.Array) -> list[jax.Array]:
        return [products[0] if activation is None else activation(*products)]

    options = {"gpu": gpu, "precision": precision, "name": name}
    return Rows(*_run(operands, epilogue, [dtype or operands.x.dtype], tactic, options))


@functools.partial(
    jax.jit,
    static_argnames=("tactic", "gpu", "precision", "activation", "to_save", "dtype", "saved_dtype"),
)
def matmul_and_save(
    operands: Operands,
    *,
    tactic: TritonTactic,
    gpu: Gpu,
    precision: str,
    activation: Elementwise,
    to_save: Callable[..., Any] | None = None,
    dtype: DTypeLike | None = None,
    saved_dtype: DTypeLike,
) -> tuple[Rows, tuple[jax.Array, ...]]:
    """What `tiled_matmul` returns, and the activation's arguments in `saved_dtype`.

    `to_save` adjusts the arguments if they are rounded to 16 bits.
    """
    adjust = to_save if jnp.dtype(saved_dtype).itemsize == 2 else None

    def epilogue(*products: jax.Array) -> list[jax.Array]:
        return [activation(*products), *(products if adjust is None else adjust(*products))]

    options = {"gpu": gpu, "precision": precision, "name": "moe_up"}
    dtypes = [dtype or operands.x.dtype, *(saved_dtype for _ in operands.weights)]
    result, *arguments = _run(operands, epilogue, dtypes, tactic, options)
    return Rows(result), tuple(arguments)


def _run(
    operands: Operands,
    epilogue: Callable[..., list[jax.Array]],
    dtypes: list[DTypeLike],
    tactic: TritonTactic,
    options: dict[str, Any],
) -> tuple[jax.Array, ...]:
    formula = trace(epilogue, len(operands.weights))
    inputs = {
        "group_starts": operands.group_starts,
        "first_bias": operands.biases[0],
        "second_bias": operands.biases[1] if len(operands.weights) == 2 else None,
    }
    inputs |= dict.fromkeys(["first_saved", "second_saved"][len(formula.results) - 1 :])
    if operands.group_starts is not None:
        options |= {"end_row": len(operands.x), "groups": len(operands.group_starts) - 1}
    outputs = tuple(shaped(operands.output_shape(tactic.tile_rows), dtype) for dtype in dtypes)
    return launch_matmul(
        _matmul, operands, inputs, outputs, tactic=tactic, formula=formula, **options
    )


@kernel
def _matmul(
    terms: tl.tuple,
    adapters: "tl.tuple | None",
    table: tl.tuple,
    gather: "tl.tensor | None",
    row_scales: "tl.tensor | None",
    group_starts: "tl.tensor | None",
    first_bias: "tl.tensor | None",
    second_bias: "tl.tensor | None",
    out: tl.tensor,
    first_saved: "tl.tensor | None",
    second_saved: "tl.tensor | None",
    label: tl.constexpr,
    static: tl.constexpr,
    formula: tl.constexpr,
    end_row: tl.constexpr = 0,
    groups: tl.constexpr = 0,
) -> None:
    row_tile, column_tile = place_of_block(static)
    if group_starts is not None:
        _zero_rows(out, 0, tl.load(group_starts), row_tile, column_tile, static)
        _zero_rows(out, tl.load(group_starts + groups), end_row, row_tile, column_tile, static)
    live_tiles = table[0]
    if row_tile >= tl.load(live_tiles):
        return
    tile = find_tile(row_tile, column_tile, table, gather, group_starts, static)
    products = multiply(terms, adapters, tile, static)

    # The widest float32 tiles would spill registers if they were finished all at once.
    width: tl.constexpr = _PIECE if static.rounds_first else static.tile_columns
    first = cut(_scale_and_shift(products[0], row_scales, first_bias, tile, static), width)
    if len(products) == 2:
        second = cut(_scale_and_shift(products[1], row_scales, second_bias, tile, static), width)
    for i in tl.static_range(len(first)):
        results = evaluate(formula, (first[i], second[i]) if len(products) == 2 else (first[i],))
        columns = tile.first_column + i * width + tl.arange(0, width)
        offsets = in_matrix(tile.rows, columns, static.columns)
        is_inside = both(tile.is_row, is_below(columns, static.columns, static.tile_columns))
        tl.store(out + offsets, results[0], is_inside)
        if first_saved is not None:
            tl.store(first_saved + offsets, results[1], is_inside)
        if second_saved is not None:
            tl.store(second_saved + offsets, results[2], is_inside)


@triton.jit
def _scale_and_shift(
    product: tl.tensor,
    row_scales: "tl.tensor | None",
    bias: "tl.tensor | None",
    tile: Tile,
    static: tl.constexpr,
) -> tl.tensor:
    if row_scales is not None:
        product *= tl.load(row_scales + tile.rows)[:, None]
    if bias is not None:
        pointers = bias + tile.expert * static.columns + tile.columns
        product += tl.load(pointers, tile.is_column, 0.0).to(tl.float32)[None, :]
    return product


@triton.jit
def _zero_rows(
    out: tl.tensor,
    first_row: "tl.tensor | int",
    end_row: "tl.tensor | int",
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    static: tl.constexpr,
) -> None:
    """This block's part of the rows that no group has. Live or not, the tiles cover them all."""
    rows = first_row + row_tile.to(tl.int64) * static.tile_rows + tl.arange(0, static.tile_rows)
    columns = column_tile * static.tile_columns + tl.arange(0, static.tile_columns)
    is_inside = both(rows < end_row, columns < static.columns)
    tl.store(out + in_matrix(rows, columns, static.columns), 0, is_inside)
