"""Each expert's `gatheredᵀ @ padded`, summed over its rows.

One block computes a piece of the output from start to end, so nothing is atomic.
"""

import functools

import jax
import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import as_operand
from moe_jax._backends.triton.kernels.indices import both, in_matrix, is_below
from moe_jax._backends.triton.kernels.launch import kernel, launch
from moe_jax._backends.triton.kernels.tile import place_in_bands
from moe_jax._backends.triton.tactics import TritonTactic
from pallas_kernels.contract import Gpu, TileTable, expert_spans, shaped


@functools.partial(jax.jit, static_argnames=("experts", "transpose", "tactic", "gpu", "precision"))
def weight_gradient(
    x: jax.Array,
    gather: jax.Array,
    padded: jax.Array,
    table: TileTable,
    *,
    experts: int,
    transpose: bool = False,
    tactic: TritonTactic,
    gpu: Gpu,
    precision: str,
) -> jax.Array:
    """Returns [E, M, N], or [E, N, M] if `transpose`. An expert with no rows gets zeros.

    Args:
      x: [any, M].
      gather: For each row of `padded`, its row of `x`.
      padded: A sorted buffer [rows, N].
      table: Its tiles.
      experts: E.
      transpose: Whether to store each matrix transposed.
      tactic: Its rows run along M, and its steps along the sorted rows.
      gpu: The card.
      precision: For float32 operands, as `tl.dot` names it.
    """
    height, width = x.shape[1], padded.shape[1]
    tiles = triton.cdiv(height, tactic.tile_rows) * triton.cdiv(width, tactic.tile_columns)
    spans = expert_spans(table, experts, len(padded) // len(table.expert))
    (result,) = launch(
        _weight_gradient,
        {"x": x, "gather": gather, "padded": padded, "spans": spans},
        (shaped((experts, width, height) if transpose else (experts, height, width), x.dtype),),
        name="moe_weight_gradient",
        blocks=experts * tiles,
        gpu=gpu,
        warps=tactic.warps,
        stages=tactic.stages,
        height=height,
        width=width,
        transpose=transpose,
        tactic=tactic,
        precision=precision,
    )
    return result


@kernel
def _weight_gradient(
    x: tl.tensor,
    gather: tl.tensor,
    padded: tl.tensor,
    spans: tl.tuple,
    out: tl.tensor,
    label: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    transpose: tl.constexpr,
    tactic: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    down: tl.constexpr = (height + tactic.tile_rows - 1) // tactic.tile_rows
    across: tl.constexpr = (width + tactic.tile_columns - 1) // tactic.tile_columns
    expert, block = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top, left = place_in_bands(block, down, across, tactic.band_tiles)
    of_x = top * tactic.tile_rows + tl.arange(0, tactic.tile_rows)
    of_padded = left * tactic.tile_columns + tl.arange(0, tactic.tile_columns)
    is_of_x = is_below(of_x, height, tactic.tile_rows)
    is_of_padded = is_below(of_padded, width, tactic.tile_columns)

    first_row, size = tl.load(spans[0] + expert), tl.load(spans[1] + expert)
    offsets = tl.arange(0, tactic.depth)
    padded += in_matrix(first_row + offsets, of_padded, width)
    gather += first_row + offsets
    sources = tl.load(gather, offsets < size, 0)
    total = tl.zeros((of_x.shape[0], of_padded.shape[0]), tl.float32)
    for start in range(0, size, tactic.depth):
        is_row = offsets < size - start
        gathered = tl.load(x + in_matrix(sources, of_x, height), both(is_row, is_of_x), 0.0)
        rows = tl.load(padded + tl.cast(start, tl.int64) * width, both(is_row, is_of_padded), 0.0)
        # Loaded a step ahead by hand: left to Triton, the indices would take half of the stages.
        sources = tl.load(gather + start + tactic.depth, offsets + tactic.depth < size - start, 0)
        gathered, rows = as_operand(gathered, precision), as_operand(rows, precision)
        total = tl.dot(tl.trans(gathered), rows, total, input_precision=precision)

    matrix = out + expert.to(tl.int64) * height * width
    if transpose:
        pointers = matrix + in_matrix(of_padded, of_x, height)
        tl.store(pointers, tl.trans(total), both(is_of_padded, is_of_x))
    else:
        tl.store(matrix + in_matrix(of_x, of_padded, width), total, both(is_of_x, is_of_padded))
