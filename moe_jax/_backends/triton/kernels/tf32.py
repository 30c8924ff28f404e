"""Rounds float32 rows to TF32 ahead of a matmul.

Hopper's tensor cores read their second operand from shared memory, where TF32 must have its summed
axis innermost. One that is already rounded and laid out so gets there without passing through
registers, in each of the many blocks that read it.
"""

import jax
import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import as_operand
from moe_jax._backends.triton.kernels.indices import both, in_matrix, is_below
from moe_jax._backends.triton.kernels.launch import kernel, launch
from moe_jax._backends.triton.kernels.tile import is_live_row
from pallas_kernels.contract import Gpu, TileTable, shaped

_ROWS, _COLUMNS = 16, 128  # Of a block. No tile is shorter.


def round_to_tf32(
    x: jax.Array, table: TileTable | None, gpu: Gpu, depth: int | None = None
) -> jax.Array:
    """With a `table`, `x` is sorted: padding rows become zero, and only live tiles are defined.

    With a `depth`, each step of that many rows is transposed: [steps, columns, depth].
    """
    (height, width), block_rows = x.shape, depth or _ROWS
    (result,) = launch(
        _round,
        {"x": x, "table": table and tuple(table)},
        (shaped((height // depth, width, depth) if depth else x.shape, x.dtype),),
        name="moe_round_tf32",
        blocks=triton.cdiv(height, block_rows) * triton.cdiv(width, _COLUMNS),
        gpu=gpu,
        height=height,
        width=width,
        tile_rows=height // len(table.expert) if table else 0,
        block_rows=block_rows,
        block_columns=_COLUMNS,
        transposes=depth is not None,
    )
    return result


@kernel
def _round(
    x: tl.tensor,
    table: "tl.tuple | None",
    out: tl.tensor,
    label: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    transposes: tl.constexpr,
) -> None:
    across: tl.constexpr = (width + block_columns - 1) // block_columns
    step, offsets = tl.program_id(0) // across, tl.arange(0, block_rows)
    rows = step * block_rows + offsets
    columns = tl.program_id(0) % across * block_columns + tl.arange(0, block_columns)
    is_row, is_column = is_below(rows, height, block_rows), is_below(columns, width, block_columns)
    is_live = is_row
    if table is not None:
        tile = step * block_rows // tile_rows
        if tile >= tl.load(table[0]):
            return
        is_live = is_live_row(tile, rows % tile_rows, table, tile_rows)
    values = tl.load(x + in_matrix(rows, columns, width), both(is_live, is_column), 0.0)
    values = as_operand(values, "tf32")
    if transposes:
        pointers = out + in_matrix(step.to(tl.int64) * width + columns, offsets, block_rows)
        tl.store(pointers, tl.trans(values), is_column[:, None])
    else:
        tl.store(out + in_matrix(rows, columns, width), values, both(is_row, is_column))
