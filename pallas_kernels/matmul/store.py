"""From results to the output, rounded for the next matmul if that quantises its activations."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx, rounding
from pallas_kernels.common import (
    NOWHERE,
    PER_ROW,
    WARPGROUP,
    Layout,
    Ref,
    full,
    iota,
    row_pieces,
    row_tiling,
    strided,
)
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.tactic import CHUNK, Tactic
from pallas_kernels.matmul.weights import FP8_BLOCK
from pallas_kernels.rounding import Rounding

_ROW_PIECES = row_pieces(threads=8, vector=8)


@dataclasses.dataclass(frozen=True)
class Store:
    """Stores one consumer's chunks."""

    tactic: Tactic
    rule: Rounding | None
    columns: int
    group_starts: Ref | None
    staging_smem: Ref | None  # [buffers, consumer_rows, 64]
    out_gmem: Ref
    scales_gmem: Ref | None

    @staticmethod
    def scratch(tactic: Tactic, dtype: Any) -> Any:
        if dtype == jnp.float32:  # Its pieces are wide enough to go straight from registers.
            return None
        shape = tactic.consumers, tactic.staging_buffers, tactic.consumer_rows, CHUNK
        return plgpu.SMEM(shape, dtype, transforms=row_tiling(dtype, CHUNK))

    def __call__(self, results: Iterable[tuple[Tile, jax.Array]]) -> None:
        if self.rule == "block":
            blocks = itertools.batched(results, FP8_BLOCK // CHUNK)
            results = itertools.chain.from_iterable(map(self._to_fp8, blocks))
        for i, (chunk, values) in enumerate(results):
            if self.staging_smem is None:
                self._put_live_rows(chunk, values, plgpu.Layout.WGMMA)
                continue
            staging_smem = self.staging_smem.at[i % self.tactic.staging_buffers]
            self._stage(
                rounding.round_to_odd(values) if self.rule == "mx" else values, staging_smem
            )
            self._send(chunk, staging_smem)

    def _to_fp8(self, block: tuple[tuple[Tile, jax.Array], ...]) -> list[tuple[Tile, jax.Array]]:
        """Stores the scales of 128 columns, and returns their codes."""
        chunks, pieces = zip(*block, strict=True)
        if self.columns % FP8_BLOCK:
            pieces = pieces[0], jnp.where(chunks[1].column < self.columns, pieces[1], 0)
        scales = rounding.fp8_scales(rounding.largest_in_rows(pieces))
        rows = chunks[0].row + plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=PER_ROW)
        place = lax.div(chunks[0].column, jnp.int32(FP8_BLOCK))
        ptx.put(self.scales_gmem, rows, place, values=scales, layout=PER_ROW)
        codes = (rounding.fp8_codes(piece, scales, plgpu.Layout.WGMMA) for piece in pieces)
        return list(zip(chunks, codes, strict=True))

    def _stage(self, values: jax.Array, staging_smem: Ref) -> None:
        values = values.astype(staging_smem.dtype)
        # The store that last used this buffer must have read it.
        plgpu.wait_smem_to_gmem(self.tactic.staging_buffers - 1, wait_read_only=True)
        if self.tactic.swap:
            transposed = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
            staging_smem.transpose((1, 0))[...] = transposed
        else:
            staging_smem[...] = values
        plgpu.commit_smem()

    def _send(self, chunk: Tile, staging_smem: Ref) -> None:
        is_mostly_padding = not self.tactic.swap and self.tactic.consumers == 1
        if self.rule == "mx":
            values = plgpu.load(staging_smem, layout=_ROW_PIECES).astype(jnp.float32)
            self._put_live_rows(chunk, rounding.round_mx(values, _ROW_PIECES), _ROW_PIECES)
        # Without padding, the rows after the live ones are the next expert's.
        elif self.group_starts is not None or (is_mostly_padding and self.rule is None):
            self._put_live_rows(chunk, plgpu.load(staging_smem, layout=_ROW_PIECES), _ROW_PIECES)
        else:
            rows, columns = pl.ds(chunk.row, self.tactic.consumer_rows), pl.ds(chunk.column, CHUNK)
            # TMA drops a chunk that is past the edge.
            plgpu.copy_smem_to_gmem(staging_smem, self.out_gmem.at[rows, columns])

    def _put_live_rows(self, chunk: Tile, values: jax.Array, layout: Layout) -> None:
        shape, first_row = values.shape, chunk.row
        if self.group_starts is not None:
            first_row = self.group_starts[chunk.expert] + chunk.row_in_expert
        row, column = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=layout) for i in (0, 1))
        row = jnp.where(row < chunk.live_rows, first_row + row, NOWHERE)
        values = values.astype(self.out_gmem.dtype)
        ptx.put(self.out_gmem, row, chunk.column + column, values=values, layout=layout)


def zero_rows_from(first_row: jax.Array, out_gmem: Ref) -> None:
    """Zeroes the end of the output, with the rows shared among the blocks."""
    vector = 8
    width = WARPGROUP * vector
    layout = strided(width, vector)
    zeros = full((width,), jnp.zeros((), out_gmem.dtype), layout)

    @pl.loop(first_row + lax.axis_index("block"), out_gmem.shape[0], step=lax.axis_size("block"))
    def _(row: jax.Array) -> None:
        @pl.loop(0, out_gmem.shape[1], step=width)
        def _(column: jax.Array) -> None:
            ptx.put(out_gmem, row, column + iota(width, vector), values=zeros, layout=layout)
