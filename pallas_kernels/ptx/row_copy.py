"""Asynchronous copies of scattered rows into a wgmma operand, which Hopper's TMA cannot do."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.common import SWIZZLE_BYTES, WARPGROUP, Layout, Ref, iota, row_tiling, strided
from pallas_kernels.compat import READ_ONLY_REF
from pallas_kernels.ptx import builder
from pallas_kernels.ptx.builder import Value, constant

_PIECE_BYTES = 16
_THREADS_PER_ROW = SWIZZLE_BYTES // _PIECE_BYTES


def row_offsets(count: int) -> tuple[jax.Array, Layout]:
    """0 to `count` - 1, each once for every thread that copies a piece of that row."""
    size = count * _THREADS_PER_ROW
    return lax.div(iota(size), jnp.int32(_THREADS_PER_ROW)), strided(size)


def _plain_copy_rows(src_gmem: Ref, rows: jax.Array, column: jax.Array, dst_smem: Ref) -> None:
    parts, _, width = dst_smem.shape
    columns = column + jnp.arange(parts * width).reshape(parts, 1, width)
    picked = src_gmem[...].at[rows[::_THREADS_PER_ROW, None], columns]
    dst_smem[...] = picked.get(mode="fill", fill_value=0, wrap_negative_indices=False)


@builder.with_twin(_plain_copy_rows)
def copy_rows(src_gmem: Ref, rows: jax.Array, column: jax.Array, dst_smem: Ref) -> None:
    """Starts copying `src_gmem[rows]`, from `column` on, as one group.

    `dst_smem` is [parts, rows, 128 bytes] with `row_tiling`, and `column` a multiple of all the
    parts' width. `rows` is laid out as by `row_offsets`. A row or a part that is out
    of bounds is filled with zeros and reads nothing.
    """
    (parts, height, width), item_bytes = dst_smem.shape, jnp.dtype(src_gmem.dtype).itemsize
    dst_type = plgpu.RefType(row_tiling(src_gmem.dtype))
    types = READ_ONLY_REF, strided(rows.size), plgpu.Layout.WG_SPLAT(()), dst_type

    @plgpu.inline_mgpu(arg_types=types)
    def start(_: Any, src: Value, rows: Any, column: Any, dst: Value) -> None:
        thread = builder.thread_in_warpgroup()
        piece = arith.remui(thread, constant(_THREADS_PER_ROW))
        piece_column = arith.muli(piece, constant(_PIECE_BYTES // item_bytes))
        column_bytes = arith.muli(column.registers.item(), constant(item_bytes))
        # The swizzle permutes the pieces of a row by the row's number, modulo 8.
        row_phase = arith.remui(arith.divui(thread, constant(_THREADS_PER_ROW)), constant(8))
        offset = arith.muli(arith.xori(thread, row_phase), constant(_PIECE_BYTES))
        target = arith.addi(llvm.ptrtoint(builder.int_type(), mgpu.utils.memref_ptr(dst)), offset)
        for i, row in enumerate(builder.leading_elements(rows)):
            # All but `column_bytes` stays the same along a row, so it leaves the caller's loop.
            source, in_bounds = builder.locate(src, [row, piece_column])
            source = arith.addi(source, arith.extui(builder.int_type(64), column_bytes))
            for part in range(parts):
                if part and src_gmem.shape[1] % (parts * width):
                    end = constant(src_gmem.shape[1] - part * width)
                    is_inside = arith.cmpi(arith.CmpIPredicate.slt, column.registers.item(), end)
                    in_bounds = arith.andi(in_bounds, is_inside)
                skipped = part * height * SWIZZLE_BYTES + i * WARPGROUP * _PIECE_BYTES
                mgpu.utils.inline_ptx(
                    "{ .reg .pred zero_fill; not.pred zero_fill, $2; "
                    "cp.async.cg.shared.global [$0], [$1], 16, zero_fill; }",
                    arith.addi(target, constant(skipped)),
                    arith.addi(source, constant(part * SWIZZLE_BYTES, 64)),
                    in_bounds,
                )
        mgpu.utils.inline_ptx("cp.async.commit_group;")

    start(src_gmem, rows, lax.convert_element_type(column, jnp.int32), dst_smem)


@builder.with_twin(lambda pending: plgpu.commit_smem())
def wait_copied_rows(pending: int) -> None:
    """Waits until at most `pending` of this thread's `copy_rows` groups are unfinished."""
    builder.emit(f"cp.async.wait_group {pending};")


@builder.with_twin(lambda: None)
def fence_copied_rows() -> None:
    """Shows copied rows to wgmma, which reads through another proxy than `cp.async` writes."""
    builder.emit("fence.proxy.async.shared::cta;")
