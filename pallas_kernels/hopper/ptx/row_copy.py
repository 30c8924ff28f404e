"""Asynchronous copies of scattered rows into a wgmma operand, which Hopper's TMA cannot do."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import SWIZZLE_BYTES, WARPGROUP, Layout, iota, row_tiling, strided
from pallas_kernels.hopper.compat import READ_ONLY_REF
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value, constant

_PIECE_BYTES = 16
_THREADS_PER_ROW = SWIZZLE_BYTES // _PIECE_BYTES


def row_offsets(count: int) -> tuple[jax.Array, Layout]:
    """0 to `count` - 1, each once for every thread that copies a piece of that row."""
    size = count * _THREADS_PER_ROW
    return lax.div(iota(size), jnp.int32(_THREADS_PER_ROW)), strided(size)


def _plain_copy_rows(
    src_gmem: Ref, rows: jax.Array, column: jax.Array, dst_smem: Ref, *_: bool
) -> None:
    parts, _, width = dst_smem.shape
    columns = column + jnp.arange(parts * width).reshape(parts, 1, width)
    picked = src_gmem[...].at[rows[::_THREADS_PER_ROW, None], columns]
    dst_smem[...] = picked.get(mode="fill", fill_value=0, wrap_negative_indices=False)


@builder.with_twin(_plain_copy_rows)
def copy_rows(
    src_gmem: Ref, rows: jax.Array, column: jax.Array, dst_smem: Ref, keeps_addresses: bool = False
) -> None:
    """Starts copying `src_gmem[rows]`, from `column` on.

    `dst_smem` is [parts, rows, 128 bytes] with `row_tiling`, and `column` a multiple of all the
    parts' width. `rows` is laid out as by `row_offsets`. A row or a later part that is out of
    bounds is filled with zeros, and reads nothing.

    With `keeps_addresses`, a loop along the rows works out their addresses once, and spends two
    registers on each.
    """
    (parts, height, width), item_bytes = dst_smem.shape, jnp.dtype(src_gmem.dtype).itemsize
    dst_type = plgpu.RefType(row_tiling(src_gmem.dtype))
    types = READ_ONLY_REF, strided(rows.size), plgpu.Layout.WG_SPLAT(()), dst_type

    @plgpu.inline_mgpu(arg_types=types)
    def start(_: Any, src: Value, rows: Any, column: Any, dst: Value) -> None:
        thread = builder.thread_in_warpgroup()
        piece = arith.remui(thread, constant(_THREADS_PER_ROW))
        piece_column = arith.muli(piece, constant(_PIECE_BYTES // item_bytes))
        row_bytes = src.type.get_strides_and_offset()[0][0] * item_bytes
        # The swizzle permutes the pieces of a row by the row's number, modulo 8.
        row_phase = arith.remui(arith.divui(thread, constant(_THREADS_PER_ROW)), constant(8))
        offset = arith.muli(arith.xori(thread, row_phase), constant(_PIECE_BYTES))
        target = arith.addi(llvm.ptrtoint(builder.int_type(), mgpu.utils.memref_ptr(dst)), offset)
        first_column = column.registers.item()
        first_row, _ = builder.locate(src, [constant(0), arith.addi(first_column, piece_column)])
        # For each part, how many rows can be read: none if it lies past the edge.
        limits = [constant(src_gmem.shape[0])] * parts
        for part in range(1, parts if src_gmem.shape[1] % (parts * width) else 0):
            end = constant(src_gmem.shape[1] - part * width)
            is_inside = arith.cmpi(arith.CmpIPredicate.slt, first_column, end)
            limits[part] = arith.select(is_inside, limits[0], constant(0))
        for i, row in enumerate(builder.leading_elements(rows)):
            own_target = arith.addi(target, constant(i * WARPGROUP * _PIECE_BYTES))
            source, stride = first_row, row_bytes
            if keeps_addresses:  # The compiler hoists this product, but not one in inline PTX.
                skipped = arith.muli(arith.extui(builder.int_type(64), row), constant(stride, 64))
                source, stride = arith.addi(first_row, skipped), 0
            text = _copy_piece(stride, parts, part_bytes=height * SWIZZLE_BYTES)
            mgpu.utils.inline_ptx(text, own_target, source, row, *limits)

    start(src_gmem, rows, lax.convert_element_type(column, jnp.int32), dst_smem)


def _copy_piece(row_bytes: int, parts: int, part_bytes: int) -> str:
    """PTX that takes a target, an address, a row, and a limit for each part.

    It reads `row` × `row_bytes` past that address.
    """
    copies = "".join(
        f"setp.ge.u32 zero_fill, $2, ${3 + part}; cp.async.cg.shared.global "
        f"[$0 + {part * part_bytes}], [source + {part * SWIZZLE_BYTES}], 16, zero_fill; "
        for part in range(parts)
    )
    return (
        "{ .reg .pred zero_fill; .reg .b64 source; "
        f"mad.wide.u32 source, $2, {row_bytes}, $1; {copies}}}"
    )


@builder.with_twin(lambda: None)
def fence_copied_rows() -> None:
    """Shows copied rows to wgmma, which reads through another proxy than `cp.async` writes."""
    builder.emit("fence.proxy.async.shared::cta;")
