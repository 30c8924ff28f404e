"""Which rows and columns a block of a grouped matmul computes."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.indices import is_below


class Tile(NamedTuple):
    expert: tl.tensor  # int64, so that offsets into the weights are.
    sources: tl.tensor  # The rows of x that it reads.
    rows: tl.tensor  # The rows of the output that it writes.
    is_row: tl.tensor  # False for padding.
    first_column: tl.tensor
    columns: tl.tensor
    is_column: tl.tensor


@triton.jit
def place_in_bands(
    block: tl.tensor, down: tl.tensor, across: tl.constexpr, band_tiles: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block's row and column in a grid of tiles.

    Blocks go down a band of rows before they move across, so those that run together share both
    operands in L2.
    """
    top, in_band = block // (band_tiles * across) * band_tiles, block % (band_tiles * across)
    height = tl.minimum(down - top, band_tiles)
    return top + in_band % height, in_band // height


@triton.jit
def place_of_block(static: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    across: tl.constexpr = (static.columns + static.tile_columns - 1) // static.tile_columns
    return place_in_bands(tl.program_id(0), tl.num_programs(0) // across, across, static.band_tiles)


@triton.jit
def is_live_row(
    row_tile: tl.tensor, offsets: tl.tensor, table: tl.tuple, tile_rows: tl.constexpr
) -> tl.tensor:
    """Whether the rows at these `offsets` in a live tile are not padding."""
    first_tiles, expert_rows = table[2], table[3]
    in_expert = (row_tile - tl.load(first_tiles + row_tile)) * tile_rows + offsets
    return in_expert < tl.load(expert_rows + row_tile)


@triton.jit
def find_tile(
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    table: tl.tuple,
    gather: "tl.tensor | None",
    group_starts: "tl.tensor | None",
    static: tl.constexpr,
) -> Tile:
    """`row_tile` must be live."""
    experts, first_tiles = table[1], table[2]
    expert, offsets = tl.load(experts + row_tile), tl.arange(0, static.tile_rows)
    if group_starts is None:
        rows = row_tile * static.tile_rows + offsets
    else:
        in_expert = (row_tile - tl.load(first_tiles + row_tile)) * static.tile_rows + offsets
        rows = tl.load(group_starts + expert) + in_expert
    # Padding's entries are undefined, but masking this load would make it wait for the table.
    sources = rows if gather is None else tl.load(gather + rows)
    is_row = is_live_row(row_tile, offsets, table, static.tile_rows)

    first_column = column_tile * static.tile_columns
    columns = first_column + tl.arange(0, static.tile_columns)
    is_column = is_below(columns, static.columns, static.tile_columns)
    return Tile(expert.to(tl.int64), sources, rows, is_row, first_column, columns, is_column)
