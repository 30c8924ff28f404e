"""The main loop of a grouped matmul. Triton pipelines its loads through shared memory."""

import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import add_product, as_bytes, as_operand, decode_e4m3
from moe_jax._backends.triton.kernels.decode import (
    decode_step,
    decode_to_fp8,
    decode_transposed,
    fp8_unit,
    load_fp8,
    load_fp8_scale,
    scale_sums,
)
from moe_jax._backends.triton.kernels.indices import both, in_matrix, in_transpose, is_below
from moe_jax._backends.triton.kernels.tile import Tile
from pallas_kernels.contract import FP8_BLOCK

_FP8_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def multiply(
    terms: tl.tuple, adapters: "tl.tuple | None", tile: Tile, static: tl.constexpr
) -> tl.tuple:
    """A tile's float32 products, one for each matrix, with their adapters' terms.

    They are added up over `terms` of ((x, any scales), matrices).
    """
    is_pair: tl.constexpr = len(terms[0][1]) == 2
    first = _oriented(tl.zeros((tile.rows.shape[0], tile.columns.shape[0]), static.sums), static)
    second = tl.zeros_like(first)
    offsets = tl.arange(0, static.depth)
    places = in_matrix(tile.sources, offsets, static.row_width)
    steps: tl.constexpr = (static.inputs + static.depth - 1) // static.depth
    units: tl.tuple = ()
    for i in tl.static_range(len(terms[0][1])):
        units = units + (fp8_unit(terms[0][1][i], tile, static),)
    # One loop over all the terms keeps the pipeline full between them.
    for index in range(len(terms) * steps):
        step = tl.cast(index, tl.int32)
        x, matrices = terms[0]
        for i in tl.static_range(1, len(terms)):
            is_later = step >= steps
            x = _either(is_later, terms[i][0], x)
            matrices = (_either(is_later, terms[i][1][0], matrices[0]),)
            step = tl.where(is_later, step - steps, step)
        values = as_bytes(x[0]) if static.multiplies_fp8 and not static.has_fp8 else x[0]
        is_input = is_below(step * static.depth + offsets, static.row_width, static.depth)
        rows = tl.load(values + step * static.depth + places, both(tile.is_row, is_input), 0.0)
        first = _accumulate(first, rows, x, matrices[0], units[0], step, is_input, tile, static)
        if is_pair:
            second = _accumulate(
                second, rows, x, matrices[1], units[1], step, is_input, tile, static
            )
    products: tl.tuple = (_finish(first, terms[0][1], units, adapters, 0, tile, static),)
    if is_pair:
        products = products + (_finish(second, terms[0][1], units, adapters, 1, tile, static),)
    return products


@triton.jit
def _either(condition: tl.tensor, if_true: tl.tuple, if_false: tl.tuple) -> tl.tuple:
    pointers: tl.tuple = ()
    for i in tl.static_range(len(if_true)):
        pointers = pointers + (tl.where(condition, if_true[i], if_false[i]),)
    return pointers


@triton.jit
def _oriented(sums: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """To or from the way that the tensor cores hold them."""
    return tl.trans(sums) if static.swap else sums


@triton.jit
def _rounded(values: tl.tensor, static: tl.constexpr) -> tl.tensor:
    precision: tl.constexpr = static.precision
    return as_operand(values, precision)


@triton.jit
def _dot(rows: tl.tensor, weights: tl.tensor, total: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """float32 `weights` are rounded here, so that swapped ones then stay in registers."""
    if static.swap:
        left, right = _rounded(tl.trans(weights), static), tl.trans(rows)
    else:
        left, right = rows, _rounded(weights, static)
    precision: tl.constexpr = static.precision
    if static.multiplies_fp8:  # Its caller starts a fresh sum at each step.
        return tl.dot(left, right, total)
    else:
        return add_product(left, right, total, precision)


@triton.jit
def _accumulate(
    total: tl.tensor,
    rows: tl.tensor,
    x: tl.tuple,
    matrix: tl.tuple,
    unit: tl.tensor,
    step: tl.tensor,
    is_input: tl.tensor,
    tile: Tile,
    static: tl.constexpr,
) -> tl.tensor:
    if static.multiplies_fp8:
        return _accumulate_fp8(total, rows, x[1], matrix, unit, step, tile, static)
    else:
        if static.kind == "dense" and static.is_e4m3 and not static.has_fp8:
            weights = decode_e4m3(_load_step(as_bytes(matrix[0]), step, is_input, tile, static))
        elif static.kind == "dense":
            weights = _load_step(matrix[0], step, is_input, tile, static)
        elif static.is_transposed:
            weights = decode_transposed(matrix, step * static.depth, is_input, tile, static)
        else:
            weights = decode_step(matrix, step, tile, static)
        if not static.rounds_first:
            rows = _rounded(rows, static)
        if not rows.dtype.is_fp8():
            weights = weights.to(rows.dtype)
        return _dot(rows, weights, total, static)


@triton.jit
def _finish(
    sums: tl.tensor,
    matrices: tl.tuple,
    units: tl.tuple,
    adapters: tl.tuple,  # None if no rank is above zero.
    index: tl.constexpr,
    tile: Tile,
    static: tl.constexpr,
) -> tl.tensor:
    """From the sums for the matrix at `index` to its product [rows, columns]."""
    sums = _oriented(sums, static)
    if static.to_fp8:
        sums *= units[index][None, :]
    if not static.is_transposed:
        sums = scale_sums(sums, matrices[index], tile, static)
    rank: tl.constexpr = static.ranks[index]
    if rank.size > 0:
        offsets = tl.arange(0, rank.depth)
        thin = adapters[rank.place] + rank.first + in_matrix(tile.rows, offsets, rank.row_width)
        matrix = adapters[rank.place + 1] + tile.expert * static.columns * rank.size
        matrix += in_matrix(tile.columns, offsets, rank.size)
        sums = _oriented(sums, static)
        for start in tl.range(0, rank.size, rank.depth, num_stages=2):
            rows = _rounded(tl.load(thin + start, tile.is_row[:, None], 0.0), static)
            weights = tl.trans(tl.load(matrix + start, tile.is_column[:, None], 0.0))
            sums = _dot(rows, weights, sums, static)
        sums = _oriented(sums, static)
    return sums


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
    if static.is_transposed:
        pointers = matrix + in_matrix(tile.columns, offsets, static.inputs)
        return tl.trans(tl.load(pointers + first, both(tile.is_column, is_input), 0.0))
    elif static.swap:
        pointers = matrix + in_transpose(tile.columns, offsets, static.columns)
        is_inside = both(tile.is_column, is_input)
        return tl.trans(tl.load(pointers + first * static.columns, is_inside, 0.0))
    else:
        pointers = matrix + in_matrix(offsets, tile.columns, static.columns)
        return tl.load(pointers + first * static.columns, both(is_input, tile.is_column), 0.0)


@triton.jit
def _accumulate_fp8(
    total: tl.tensor,
    rows: tl.tensor,
    x_scales: tl.tensor,
    matrix: tl.tuple,
    unit: tl.tensor,
    step: tl.tensor,
    tile: Tile,
    static: tl.constexpr,
) -> tl.tensor:
    """Each step starts a fresh sum, so that the tensor cores' short accumulator loses no bits."""
    if static.to_fp8:
        weights = decode_to_fp8(matrix, unit, step, tile, static)
    else:
        weights = tl.trans(load_fp8(matrix[0], step, tile, static))
    if not static.has_fp8:
        rows, weights = decode_e4m3(rows), decode_e4m3(weights)
    places = tile.sources
    if static.kind == "fp8" and static.group > 0:
        blocks: tl.constexpr = static.inputs // _FP8_BLOCK
        places = places.to(tl.int64) * blocks + step // (_FP8_BLOCK // static.depth)
    factors = tl.load(x_scales + places, tile.is_row, 0.0)
    if static.kind == "fp8" and not static.per_column:  # Others wait for the sum.
        factors *= load_fp8_scale(matrix[1], step, tile, static)
    factors = factors[None, :] if static.swap else factors[:, None]
    return tl.fma(_dot(rows, weights, tl.zeros_like(total), static), factors, total)
