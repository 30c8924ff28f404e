"""The main loop of a grouped matmul. Triton pipelines its loads through shared memory."""

import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import as_bytes, as_operand, decode_e4m3
from moe_jax._backends.triton.kernels.decode import decode_step, scale_sums
from moe_jax._backends.triton.kernels.indices import both, in_matrix, is_below
from moe_jax._backends.triton.kernels.tile import Tile
from pallas_kernels.contract import FP8_BLOCK

_FP8_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def multiply(
    terms: tl.tuple, x_scales: "tl.tensor | None", tile: Tile, static: tl.constexpr
) -> tl.tuple:
    """A tile's float32 products: one for each matrix, added up over `terms` of (x, matrices)."""
    is_pair: tl.constexpr = len(terms[0][1]) == 2
    first = tl.zeros((tile.rows.shape[0], tile.columns.shape[0]), tl.float32)
    if static.swap:
        first = tl.trans(first)
    second = tl.zeros_like(first)
    for i in tl.static_range(len(terms)):
        x, matrices = terms[i]
        if static.kind == "fp8" and not static.has_fp8:
            x = as_bytes(x)
        offsets = tl.arange(0, static.depth)
        pointers = x + in_matrix(tile.sources, offsets, static.inputs)
        for step in range((static.inputs + static.depth - 1) // static.depth):
            is_input = is_below(step * static.depth + offsets, static.inputs, static.depth)
            rows = tl.load(pointers + step * static.depth, both(tile.is_row, is_input), 0.0)
            first = _accumulate(first, rows, x_scales, matrices[0], step, is_input, tile, static)
            if is_pair:
                second = _accumulate(
                    second, rows, x_scales, matrices[1], step, is_input, tile, static
                )
    if static.swap:
        first, second = tl.trans(first), tl.trans(second)
    products: tl.tuple = (scale_sums(first, terms[0][1][0], tile, static),)
    if is_pair:
        products = products + (scale_sums(second, terms[0][1][1], tile, static),)
    return products


@triton.jit
def _accumulate(
    total: tl.tensor,
    rows: tl.tensor,
    x_scales: "tl.tensor | None",
    matrix: tl.tuple,
    step: tl.tensor,
    is_input: tl.tensor,
    tile: Tile,
    static: tl.constexpr,
) -> tl.tensor:
    if static.kind == "fp8":
        return total + _fp8_product(rows, x_scales, matrix, step, tile, static)
    else:
        if static.kind == "dense" or static.kind == "transposed":
            weights = _load_step(matrix[0], step, is_input, tile, static)
        else:
            weights = decode_step(matrix, step, tile, static).to(rows.dtype)
        precision: tl.constexpr = static.precision
        rows, weights = as_operand(rows, precision), as_operand(weights, precision)
        if static.swap:
            rows, weights = tl.trans(weights), tl.trans(rows)
        return tl.dot(rows, weights, total, input_precision=precision)


@triton.jit
def _load_step(
    matrices: tl.tensor, step: tl.tensor, is_input: tl.tensor, tile: Tile, static: tl.constexpr
) -> tl.tensor:
    """Plain weights [depth, columns]."""
    matrix, offsets = (
        matrices + tile.expert * static.inputs * static.columns,
        tl.arange(0, static.depth),
    )
    first = tl.cast(step, tl.int64) * static.depth
    if static.kind == "transposed":
        pointers = matrix + in_matrix(tile.columns, offsets, static.inputs)
        return tl.trans(tl.load(pointers + first, both(tile.is_column, is_input), 0.0))
    else:
        pointers = matrix + in_matrix(offsets, tile.columns, static.columns)
        return tl.load(pointers + first * static.columns, both(is_input, tile.is_column), 0.0)


@triton.jit
def _fp8_product(
    rows: tl.tensor,
    x_scales: tl.tensor,
    matrix: tl.tuple,
    step: tl.tensor,
    tile: Tile,
    static: tl.constexpr,
) -> tl.tensor:
    """One step's, scaled.

    Each starts a fresh sum, which keeps the tensor cores' short accumulator from losing bits.
    """
    codes, scales = matrix
    blocks: tl.constexpr = static.inputs // _FP8_BLOCK
    per_block: tl.constexpr = _FP8_BLOCK // static.depth
    step = tl.cast(step, tl.int32)
    block = tile.expert * blocks + step // per_block
    codes = codes if static.has_fp8 else as_bytes(codes)
    pointers = codes + in_matrix(tile.columns, tl.arange(0, static.depth), _FP8_BLOCK)
    pointers += block * static.columns * _FP8_BLOCK + step % per_block * static.depth
    weights = tl.trans(tl.load(pointers, tile.is_column[:, None], 0.0))
    if not static.has_fp8:
        rows, weights = decode_e4m3(rows), decode_e4m3(weights)

    if static.group == 0:
        of_rows, of_matrix = x_scales + tile.sources, scales + tile.expert
    else:  # A tile lies within one column of blocks.
        across: tl.constexpr = (static.columns + static.group - 1) // static.group
        of_rows = x_scales + tile.sources.to(tl.int64) * blocks + step // per_block
        of_matrix = scales + block * across + tile.first_column // static.group
    factors = tl.load(of_rows, tile.is_row, 0.0)
    if not static.per_column:  # Those wait for the sum.
        factors *= tl.load(of_matrix)
    return tl.dot(rows, weights) * factors[:, None]
