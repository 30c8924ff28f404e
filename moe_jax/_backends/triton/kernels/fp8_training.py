"""Rounds the operands of training in block-scaled fp8, and lays them out as its matmuls read them.

Tiles have 128 rows, and all widths are multiples of 128.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import as_bytes, encode_e4m3
from moe_jax._backends.triton.kernels.formula import evaluate, trace_with_slopes
from moe_jax._backends.triton.kernels.indices import in_matrix
from moe_jax._backends.triton.kernels.launch import kernel, launch, launch_by_name
from moe_jax._backends.triton.kernels.quantize import largest_along, scales_for
from moe_jax._backends.triton.kernels.tile import is_live_row
from pallas_kernels.contract import (
    E4M3,
    FP8_BLOCK,
    ActivationGradient,
    Coding,
    Columns,
    Elementwise,
    Fp8Gradient,
    Gpu,
    Quantized,
    Rounding,
    Rows,
    TileTable,
    shaped,
)

_CODING = Coding("fp8", 8, group=FP8_BLOCK)
_SIDE = tl.constexpr(FP8_BLOCK)
_STRIP = tl.constexpr(32)  # Rows or columns taken at a time: a whole square would spill registers.


@functools.partial(jax.jit, static_argnames=("rule", "both", "gpu"))
def round_weights(
    w: jax.Array, rule: Rounding, both: bool, *, gpu: Gpu
) -> tuple[Quantized, Quantized | None]:
    """`w` [E, K, N] with a scale for each square of 128, and if `both`, its transpose too."""
    experts, inputs, columns = w.shape

    def shapes(height: int, width: int) -> tuple[jax.Array, jax.Array]:
        stack = experts, height // FP8_BLOCK
        per_square = shaped((*stack, width // FP8_BLOCK), jnp.float32)
        return shaped((*stack, width, FP8_BLOCK), E4M3), per_square

    codes, scales, *transposed = launch(
        _round_weights,
        {"w": w} | dict.fromkeys([] if both else ["transposed_codes", "transposed_scales"]),
        shapes(inputs, columns) + shapes(columns, inputs) * both,
        name="moe_round_weights",
        blocks=w.size // FP8_BLOCK**2,
        gpu=gpu,
        warps=8,
        rule=rule,
        down=inputs // FP8_BLOCK,
        across=columns // FP8_BLOCK,
    )
    other = Quantized(transposed[0], transposed[1], None, None, _CODING, columns) if both else None
    return Quantized(codes, scales, None, None, _CODING, inputs), other


@kernel
def _round_weights(
    w: tl.tensor,
    out_codes: tl.tensor,
    out_scales: tl.tensor,
    transposed_codes: "tl.tensor | None",
    transposed_scales: "tl.tensor | None",
    label: tl.constexpr,
    rule: tl.constexpr,
    down: tl.constexpr,
    across: tl.constexpr,
) -> None:
    square, offsets = tl.program_id(0), tl.arange(0, _SIDE)
    band, column = square // across, square % across
    pointers = w + in_matrix(band * _SIDE + offsets, column * _SIDE + offsets, across * _SIDE)
    values = tl.load(pointers).to(tl.float32)
    scale = scales_for(largest_along(largest_along(values, 0), 1), rule)
    codes = encode_e4m3(values / scale, False)
    _store_square((out_codes, out_scales), square, tl.trans(codes), scale)
    if transposed_codes is not None:
        mirrored = (band // down * across + column) * down + band % down
        _store_square((transposed_codes, transposed_scales), mirrored, codes, scale)


@triton.jit
def _store_square(out: tl.tuple, square: tl.tensor, codes: tl.tensor, scale: tl.tensor) -> None:
    offsets = tl.arange(0, _SIDE)
    tl.store(as_bytes(out[0]) + in_matrix(square * _SIDE + offsets, offsets, _SIDE), codes)
    tl.store(out[1] + square + tl.zeros((1, 1), tl.int32), scale)


@functools.partial(jax.jit, static_argnames=("rule", "gpu"))
def round_columns(
    x: jax.Array, gather: jax.Array, table: TileTable, rule: Rounding, *, gpu: Gpu
) -> Columns:
    """The rows of `x` that `gather` lists, with a scale for each column of each tile."""
    tiles, width = len(table.expert), x.shape[1]
    result = launch(
        _round_columns,
        {"x": x, "gather": gather, "table": tuple(table)},
        _column_shapes(tiles, width),
        name="moe_round_columns",
        blocks=tiles * width // _STRIP.value,
        gpu=gpu,
        rule=rule,
        width=width,
    )
    return Columns(*result)


@kernel
def _round_columns(
    x: tl.tensor,
    gather: tl.tensor,
    table: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    label: tl.constexpr,
    rule: tl.constexpr,
    width: tl.constexpr,
) -> None:
    tile, strip = tl.program_id(0) // (width // _STRIP), tl.program_id(0) % (width // _STRIP)
    if tile >= tl.load(table[0]):
        return
    offsets, columns = tl.arange(0, _SIDE), strip * _STRIP + tl.arange(0, _STRIP)
    pointers = x + in_matrix(tl.load(gather + tile * _SIDE + offsets), columns, width)
    values = tl.load(pointers, is_live_row(tile, offsets, table, _SIDE)[:, None], 0.0)
    _store_columns((codes, scales), values.to(tl.float32), tile * width + columns, rule)


@functools.partial(
    jax.jit, static_argnames=("activation", "rule", "weight_input", "keeps_unrounded", "gpu")
)
def fp8_activation_gradient(
    products: jax.Array,
    saved: tuple[jax.Array, ...],
    row_scales: jax.Array | None,
    table: TileTable,
    *,
    activation: Elementwise,
    rule: Rounding,
    weight_input: bool,
    keeps_unrounded: bool,
    gpu: Gpu,
) -> Fp8Gradient:
    """Brings `products` [rows, I], the gradient of the activation, back to its arguments.

    With `weight_input`, `row_scales` were applied ahead of the up projection. They are then part of
    `columns_of_arguments` alone.
    """
    rows, width = products.shape
    per_block = shaped((rows, width // FP8_BLOCK), jnp.float32)
    arguments = ["first", "second"][: len(saved)]
    outputs = {"of_scales": per_block}
    for name in "value", *arguments:
        column_codes, column_scales = _column_shapes(len(table.expert), width)
        outputs |= {f"{name}_columns": column_codes, f"{name}_column_scales": column_scales}
        if name in arguments:
            outputs |= {f"{name}_rows": shaped(products.shape, E4M3), f"{name}_scales": per_block}
        if keeps_unrounded:
            outputs[name] = shaped(products.shape, saved[0].dtype)
    inputs = {"products": products, "saved": saved, "row_scales": row_scales, "table": tuple(table)}
    out = launch_by_name(
        _activation_gradient,
        inputs,
        outputs,
        name="moe_round_gradient",
        blocks=products.size // FP8_BLOCK**2,
        gpu=gpu,
        warps=8,
        formula=trace_with_slopes(activation, len(saved)),
        rule=rule,
        weight_input=weight_input,
        width=width,
    )

    def columns(name: str) -> Columns:
        return Columns(out[f"{name}_columns"], out[f"{name}_column_scales"])

    unrounded = tuple(out[name] for name in arguments if keeps_unrounded)
    return Fp8Gradient(
        tuple(Rows(out[f"{name}_rows"], out[f"{name}_scales"]) for name in arguments),
        tuple(map(columns, arguments)),
        columns("value"),
        ActivationGradient(unrounded, out["value"], out["of_scales"]),
    )


@kernel
def _activation_gradient(
    products: tl.tensor,
    saved: tl.tuple,
    row_scales: "tl.tensor | None",
    table: tl.tuple,
    of_scales: tl.tensor,
    value: "tl.tensor | None",
    value_columns: tl.tensor,
    value_column_scales: tl.tensor,
    first: "tl.tensor | None",
    first_rows: tl.tensor,
    first_scales: tl.tensor,
    first_columns: tl.tensor,
    first_column_scales: tl.tensor,
    second: "tl.tensor | None",
    second_rows: "tl.tensor | None",
    second_scales: "tl.tensor | None",
    second_columns: "tl.tensor | None",
    second_column_scales: "tl.tensor | None",
    label: tl.constexpr,
    formula: tl.constexpr,
    rule: tl.constexpr,
    weight_input: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A block computes its square twice: in strips of whole rows, then of whole columns."""
    by_rows: tl.tuple = ((first_rows, first_scales),)
    by_columns: tl.tuple = (
        (value_columns, value_column_scales),
        (first_columns, first_column_scales),
    )
    if len(saved) == 2:
        by_rows = by_rows + ((second_rows, second_scales),)
        by_columns = by_columns + ((second_columns, second_column_scales),)
    across: tl.constexpr = width // _SIDE
    tile, square = tl.program_id(0) // across, tl.program_id(0) % across
    if tile >= tl.load(table[0]):
        return
    for start in range(0, _SIDE, _STRIP):
        offsets = start + tl.arange(0, _STRIP)
        rows, is_row = tile * _SIDE + offsets, is_live_row(tile, offsets, table, _SIDE)
        places = in_matrix(rows, square * _SIDE + tl.arange(0, _SIDE), width)
        of_blocks = rows.to(tl.int64)[:, None] * across + square
        dots, results = _pull_back(products, saved, places, is_row, formula)
        tl.store(of_scales + of_blocks, tl.sum(dots, 1, keep_dims=True))
        for i in tl.static_range(len(results)):
            values = results[i] if weight_input else _scaled(results[i], row_scales, rows, is_row)
            if value is not None:
                tl.store((value if i == 0 else first if i == 1 else second) + places, values)
            if i > 0:
                scales = scales_for(largest_along(values, 1), rule)
                tl.store(as_bytes(by_rows[i - 1][0]) + places, encode_e4m3(values / scales, True))
                tl.store(by_rows[i - 1][1] + of_blocks, scales)

    every = tl.arange(0, _SIDE)
    all_rows, is_live = tile * _SIDE + every, is_live_row(tile, every, table, _SIDE)
    for start in range(0, _SIDE, _STRIP):
        columns = square * _SIDE + start + tl.arange(0, _STRIP)
        strip = _pull_back(products, saved, in_matrix(all_rows, columns, width), is_live, formula)[
            1
        ]
        for i in tl.static_range(len(strip)):
            part = strip[i]
            if i > 0 or not weight_input:
                part = _scaled(part, row_scales, all_rows, is_live)
            _store_columns(by_columns[i], part, tile * width + columns, rule)


@triton.jit
def _pull_back(
    products: tl.tensor,
    saved: tl.tuple,
    places: tl.tensor,
    is_row: tl.tensor,
    formula: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """G · a, and then a and G times each of its slopes. All are zero in padding rows."""
    gradient = tl.load(products + places, is_row[:, None], 0.0).to(tl.float32)
    arguments: tl.tuple = ()
    for i in tl.static_range(len(saved)):
        arguments = arguments + (tl.load(saved[i] + places, is_row[:, None], 0.0).to(tl.float32),)
    values = evaluate(formula, arguments)
    results: tl.tuple = (tl.where(is_row[:, None], values[0], 0.0),)
    for i in tl.static_range(1, len(values)):
        results = results + (tl.where(is_row[:, None], gradient * values[i], 0.0),)
    return gradient * results[0], results


@triton.jit
def _scaled(
    values: tl.tensor, row_scales: "tl.tensor | None", rows: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    if row_scales is not None:
        values *= tl.load(row_scales + rows, is_row, 0.0)[:, None]
    return values


def _column_shapes(tiles: int, width: int) -> tuple[jax.Array, jax.Array]:
    return shaped((tiles, width, FP8_BLOCK), E4M3), shaped((tiles, width), jnp.float32)


@triton.jit
def _store_columns(out: tl.tuple, values: tl.tensor, places: tl.tensor, rule: tl.constexpr) -> None:
    """Rounds some columns of a tile into `Columns`, where their scales have these `places`."""
    scales = scales_for(largest_along(values, 0), rule)
    codes = tl.trans(encode_e4m3(values / scales, True))
    tl.store(as_bytes(out[0]) + in_matrix(places, tl.arange(0, _SIDE), _SIDE), codes)
    tl.store(out[1] + places[None, :], scales)
