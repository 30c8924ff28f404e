"""Each expert's `leftᵀ @ right`, summed over its rows.

One block computes a piece of the output from start to end, so nothing is atomic.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from moe_jax._backends.triton.kernels.bits import add_product, as_bytes, as_operand, decode_e4m3
from moe_jax._backends.triton.kernels.indices import both, cut, in_matrix, in_transpose, is_below
from moe_jax._backends.triton.kernels.launch import kernel, launch
from moe_jax._backends.triton.kernels.tf32 import round_to_tf32
from moe_jax._backends.triton.kernels.tile import place_in_bands
from moe_jax._backends.triton.tactics import TritonTactic
from pallas_kernels.contract import FP8_BLOCK, Columns, Gpu, TileTable, expert_spans, shaped

_NAME = "moe_weight_gradient"
_FP8_BLOCK = tl.constexpr(FP8_BLOCK)
_PART = tl.constexpr(64)  # Columns that are added to a running gradient at a time.


@dataclasses.dataclass(frozen=True)
class _Static:
    """All that is known when the kernel is compiled."""

    height: int  # M
    width: int  # N
    tactic: TritonTactic
    transpose: bool = False
    precision: str = "tf32"
    sums: Any = tl.float32
    is_fp8: bool = False  # Whether the operands are `Columns`.
    has_fp8: bool = False


class _Piece(NamedTuple):
    """A block's part of a matrix, and the sorted rows that it sums over."""

    of_left: tl.tensor
    is_of_left: tl.tensor
    of_right: tl.tensor
    is_of_right: tl.tensor
    first_row: tl.tensor
    size: tl.tensor


@functools.partial(
    jax.jit,
    static_argnames=(
        "experts",
        "transpose",
        "tactic",
        "gpu",
        "precision",
        "dtype",
        "columns",
        "name",
    ),
)
def weight_gradient(
    x: jax.Array,
    gather: jax.Array | None,
    padded: jax.Array,
    table: TileTable,
    *,
    experts: int,
    transpose: bool = False,
    tactic: TritonTactic,
    gpu: Gpu,
    precision: str,
    dtype: DTypeLike | None = None,
    onto: jax.Array | None = None,
    columns: int | None = None,
    name: str = _NAME,
) -> jax.Array:
    """Returns [E, M, N], or [E, N, M] if `transpose`. An expert with no rows gets zeros.

    Args:
      x: [any, M].
      gather: For each row of `padded`, its row of `x`. With None, `x` is sorted and padded too.
      padded: A sorted buffer [rows, N].
      table: Its tiles.
      experts: E.
      transpose: Whether to store each matrix transposed.
      tactic: Its rows run along M, and its steps along the sorted rows.
      gpu: The card.
      precision: For float32 operands, as `tl.dot` names it.
      dtype: The result's, by default that of `x`.
      onto: float32 matrices that the sums are added to, in place.
      columns: How many of `padded` matter. It computes them all.
      name: For profilers.
    """
    sums = tl.int32 if x.dtype == jnp.int8 else tl.float32
    static = _Static(x.shape[1], padded.shape[1], tactic, transpose, precision, sums)
    spans = expert_spans(table, experts, len(padded) // len(table.expert))
    if tactic.rounds_first:
        padded = round_to_tf32(padded, table, gpu, tactic.depth)
    inputs = {"left": x, "gather": gather, "right": padded, "spans": spans}
    return _run(inputs, static, gpu, dtype or x.dtype, onto, name)


@functools.partial(jax.jit, static_argnames=("experts", "tactic", "gpu", "dtype"))
def fp8_weight_gradient(
    left: Columns,
    right: Columns,
    table: TileTable,
    *,
    experts: int,
    tactic: TritonTactic,
    gpu: Gpu,
    dtype: DTypeLike,
    onto: jax.Array | None = None,
) -> jax.Array:
    """Returns [E, the columns of `left`, those of `right`]. The rest is as in `weight_gradient`."""
    sides = left.codes.shape[1], right.codes.shape[1]
    static = _Static(*sides, tactic, is_fp8=True, has_fp8=gpu.has_fp8)
    spans = expert_spans(table, experts, FP8_BLOCK)
    inputs = {"left": tuple(left), "gather": None, "right": tuple(right), "spans": spans}
    return _run(inputs, static, gpu, dtype, onto, _NAME)


def _run(
    inputs: dict[str, Any],
    static: _Static,
    gpu: Gpu,
    dtype: DTypeLike,
    onto: jax.Array | None,
    name: str,
) -> jax.Array:
    experts, tactic = len(inputs["spans"][0]), static.tactic
    down = triton.cdiv(static.height, tactic.tile_rows)
    sides = (static.width, static.height) if static.transpose else (static.height, static.width)
    (result,) = launch(
        _weight_gradient,
        {"onto": onto} | inputs | ({} if onto is None else {"out": None}),
        (shaped((experts, *sides), dtype if onto is None else onto.dtype),),
        name=name,
        blocks=experts * down * triton.cdiv(static.width, tactic.tile_columns),
        gpu=gpu,
        warps=tactic.warps,
        stages=tactic.stages,
        in_place=onto is not None,
        static=static,
    )
    return result


@kernel
def _weight_gradient(
    onto: "tl.tensor | None",
    left: "tl.tensor | tl.tuple",
    gather: "tl.tensor | None",
    right: "tl.tensor | tl.tuple",
    spans: tl.tuple,
    out: "tl.tensor | None",
    label: tl.constexpr,
    static: tl.constexpr,
) -> None:
    adds: tl.constexpr = onto is not None
    tactic: tl.constexpr = static.tactic
    down: tl.constexpr = (static.height + tactic.tile_rows - 1) // tactic.tile_rows
    across: tl.constexpr = (static.width + tactic.tile_columns - 1) // tactic.tile_columns
    expert, block = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row_tile, column_tile = place_in_bands(block, down, across, tactic.band_tiles)
    of_left = row_tile * tactic.tile_rows + tl.arange(0, tactic.tile_rows)
    of_right = column_tile * tactic.tile_columns + tl.arange(0, tactic.tile_columns)
    is_of_left = is_below(of_left, static.height, tactic.tile_rows)
    is_of_right = is_below(of_right, static.width, tactic.tile_columns)
    first_row, size = tl.load(spans[0] + expert), tl.load(spans[1] + expert)
    piece = _Piece(of_left, is_of_left, of_right, is_of_right, first_row, size)

    total = tl.zeros((of_left.shape[0], of_right.shape[0]), static.sums)
    if static.is_fp8:
        total = _sum_fp8(total, left, right, piece, static)
    else:
        total = _sum_rows(total, left, gather, right, piece, static)

    matrix = (onto if adds else out) + expert.to(tl.int64) * static.height * static.width
    # Beside the sums there are not registers enough for all that they are added to.
    parts = cut(total, _PART if adds else tactic.tile_columns)
    part_width: tl.constexpr = parts[0].shape[1]
    for i in tl.static_range(len(parts)):
        columns = column_tile * tactic.tile_columns + i * part_width + tl.arange(0, part_width)
        if static.transpose:
            pointers = matrix + in_transpose(of_left, columns, static.height)
        else:
            pointers = matrix + in_matrix(of_left, columns, static.width)
        is_inside = both(is_of_left, is_below(columns, static.width, tactic.tile_columns))
        sums = parts[i] + tl.load(pointers, is_inside, 0.0) if adds else parts[i]
        tl.store(pointers, sums, is_inside)


@triton.jit
def _sum_rows(
    total: tl.tensor,
    left: tl.tensor,
    gather: "tl.tensor | None",
    right: tl.tensor,
    piece: _Piece,
    static: tl.constexpr,
) -> tl.tensor:
    depth: tl.constexpr = static.tactic.depth
    precision: tl.constexpr = static.precision
    offsets = tl.arange(0, depth)
    right += piece.first_row.to(tl.int64) * static.width
    if static.tactic.rounds_first:
        right += in_matrix(piece.of_right, offsets, depth)
    else:
        right += in_matrix(offsets, piece.of_right, static.width)
    sources = _sources(gather, offsets, piece)
    for start in range(0, piece.size, depth):
        is_row = offsets < piece.size - start
        pointers = left + in_transpose(piece.of_left, sources, static.height)
        a = tl.load(pointers, both(piece.is_of_left, is_row), 0.0)
        pointers = right + tl.cast(start, tl.int64) * static.width
        if static.tactic.rounds_first:
            b = tl.trans(tl.load(pointers, piece.is_of_right[:, None], 0.0))
        else:
            b = as_operand(tl.load(pointers, both(is_row, piece.is_of_right), 0.0), precision)
        # Loaded a step ahead by hand: left to Triton, the indices would take half of the stages.
        sources = _sources(gather, start + depth + offsets, piece)
        total = add_product(as_operand(a, precision), b, total, precision)
    return total


@triton.jit
def _sources(gather: "tl.tensor | None", in_expert: tl.tensor, piece: _Piece) -> tl.tensor:
    rows = piece.first_row + in_expert
    return rows if gather is None else tl.load(gather + rows, in_expert < piece.size, 0)


@triton.jit
def _sum_fp8(
    total: tl.tensor, left: tl.tuple, right: tl.tuple, piece: _Piece, static: tl.constexpr
) -> tl.tensor:
    for start in range(0, piece.size, static.tactic.depth):
        row = piece.first_row + start
        a, of_a = _load_columns(left, row, piece.of_left, piece.is_of_left, static.height, static)
        b, of_b = _load_columns(right, row, piece.of_right, piece.is_of_right, static.width, static)
        total = tl.fma(tl.dot(a, tl.trans(b)) * of_a[:, None], of_b[None, :], total)
    return total


@triton.jit
def _load_columns(
    operand: tl.tuple,
    row: tl.tensor,
    columns: tl.tensor,
    is_column: tl.tensor,
    width: tl.constexpr,
    static: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A step's codes [columns, depth] from a sorted `row` on, and their scales."""
    codes, scales = operand
    depth: tl.constexpr = static.tactic.depth
    places = (row // _FP8_BLOCK).to(tl.int64) * width + columns
    codes = codes if static.has_fp8 else as_bytes(codes)
    codes += tl.multiple_of(row % _FP8_BLOCK, depth)
    offsets = in_matrix(places, tl.arange(0, depth), _FP8_BLOCK)
    values = tl.load(codes + offsets, is_column[:, None], 0.0)
    values = values if static.has_fp8 else decode_e4m3(values)
    return values, tl.load(scales + places, is_column, 0.0)
