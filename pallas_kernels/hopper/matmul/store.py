"""From results to the output, rounded for the next matmul if that quantises its activations."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import (
    BLOCK_ROUNDINGS,
    FP8_BLOCK,
    Elementwise,
    Operands,
    Ref,
    Rounding,
    Rows,
)
from pallas_kernels.hopper import ptx, rounding
from pallas_kernels.hopper.common import (
    NOWHERE,
    PER_ROW,
    WARPGROUP,
    Layout,
    full,
    iota,
    row_pieces,
    row_tiling,
    strided,
)
from pallas_kernels.hopper.launch import interpreting
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic

_ROW_PIECES = row_pieces(threads=8, vector=8)
_SLAB_ROWS = 16  # Stored at a time: a tall tile's would spill registers.


class Staging:
    """One consumer's buffers, in turn, for the chunks of one tile on their way to global memory."""

    def __init__(
        self, staging_smem: dict[str, Ref], consumer: jax.Array, first_turn: int = 0
    ) -> None:
        """`staging_smem` has buffers [consumers, turns, rows, columns], by the name of a dtype."""
        self._smem, self._consumer = staging_smem, consumer
        self._turns = collections.defaultdict[str, Iterator[int]](
            lambda: itertools.count(first_turn)
        )

    @staticmethod
    def scratch(tactic: HopperTactic, dtypes: Iterable[Any]) -> dict[str, Any]:
        """Pieces of 32-bit values are wide enough to go straight from registers."""
        staged = {dtype for dtype in map(jnp.dtype, dtypes) if dtype.itemsize < 4}
        buffers = tactic.staging_buffers if len(staged) == 1 else 1
        shape = tactic.consumers, buffers, tactic.consumer_rows, CHUNK
        return {
            dtype.name: plgpu.SMEM(shape, dtype, transforms=row_tiling(dtype, CHUNK))
            for dtype in staged
        }

    def stage(self, values: jax.Array, dtype: jnp.dtype, transpose: bool) -> Ref:
        """Writes an accumulator-shaped array to the next buffer, and returns that."""
        values, smem = values.astype(dtype), self._smem[dtype.name]
        buffers = smem.shape[1]
        buffer_smem = smem.at[self._consumer, next(self._turns[dtype.name]) % buffers]
        # The store that last used this buffer must have read it. The wait also syncs the warps, so
        # a fast one cannot overwrite rows that a slow one still loads.
        plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
        if dtype == jnp.float32 or (transpose and values.shape == (CHUNK, CHUNK)):
            ptx.store_chunk(values, buffer_smem, transpose)
        elif transpose:
            transposed = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
            buffer_smem.transpose((1, 0))[...] = transposed
        else:
            buffer_smem[...] = values
        plgpu.commit_smem()
        return buffer_smem

    def send(
        self,
        values: jax.Array,
        out_gmem: Ref,
        row: jax.Array,
        column: jax.Array,
        transpose: bool = False,
        adds: bool = False,
    ) -> None:
        send_chunk(
            self.stage(values, jnp.dtype(out_gmem.dtype), transpose), out_gmem, row, column, adds
        )


def send_chunk(
    smem: Ref, out_gmem: Ref, row: jax.Array, column: jax.Array, adds: bool = False
) -> None:
    """Stores it by TMA, or adds it to what is there, unless it is past the edge."""
    target = out_gmem.at[*map(pl.ds, (row, column), smem.shape)]
    copy = functools.partial(
        plgpu.copy_smem_to_gmem, smem, target, reduction_op="add" if adds else None
    )
    if interpreting():  # It would take two stores past the end for a race.
        pl.when(row < out_gmem.shape[0])(lambda: copy(commit_group=False))
        plgpu.commit_smem_to_gmem_group()
        return
    # TMA checks bounds, but Mosaic hides from it an axis that is just one chunk long. Unlike a
    # branch, a predicate still commits the group that a later wait counts on.
    copy(predicate=column < out_gmem.shape[1])


@dataclasses.dataclass(frozen=True)
class Store:
    """Stores one consumer's chunks of a tile, by the fastest way that the output allows."""

    operands: Operands
    tactic: HopperTactic
    rule: Rounding | None
    staging: Staging
    out_gmem: Rows

    def __call__(self, results: Iterable[tuple[Tile, jax.Array]]) -> None:
        if self.rule in BLOCK_ROUNDINGS:
            blocks = itertools.batched(results, FP8_BLOCK // CHUNK)
            results = itertools.chain.from_iterable(map(self._to_fp8, blocks))
        for chunk, values in results:
            self._store(chunk, values)

    def _store(self, chunk: Tile, values: jax.Array) -> None:
        # TMA would store the padding too. Tall, swapped tiles are full only with packed weights.
        is_mostly_padding = self.tactic.tile_rows <= CHUNK or (
            self.tactic.swap and not self.operands.coding.is_packed
        )
        is_wide, layout = self.out_gmem.values.dtype.itemsize == 4, plgpu.Layout.WGMMA
        if is_wide and self.tactic.swap:
            ptx.put_turned(self.out_gmem.values, chunk.row, chunk.column, chunk.live_rows, values)
        elif is_wide:
            self._put_live_rows(chunk, plgpu.layout_cast(values, layout), layout)
        elif self.rule == "mx":
            # A block's values lie in two warps, so they are rounded after staging has turned them.
            self._store_in_slabs(chunk, rounding.round_to_odd(values), _round_mx)
        elif is_mostly_padding:
            staged_smem = self.staging.stage(values, self.out_gmem.values.dtype, self.tactic.swap)
            # Reading fp8 codes this way has bank conflicts, which so few rows can afford.
            rows = plgpu.load(staged_smem, layout=_ROW_PIECES, optimized=self.rule is None)
            self._put_live_rows(chunk, rows, _ROW_PIECES)
        elif self.operands.group_starts is not None:  # The next rows are the next expert's.
            self._store_in_slabs(chunk, values, lambda rows: rows)
        else:
            gmem = self.out_gmem.values
            self.staging.send(values, gmem, chunk.row_in(gmem), chunk.column, self.tactic.swap)

    def _store_in_slabs(self, chunk: Tile, values: jax.Array, change: Elementwise) -> None:
        staged_smem = self.staging.stage(values, self.out_gmem.values.dtype, self.tactic.swap)

        @pl.loop(0, jnp.minimum(chunk.live_rows, self.tactic.consumer_rows), step=_SLAB_ROWS)
        def _(first: jax.Array) -> None:
            slab_smem = staged_smem.at[pl.ds(pl.multiple_of(first, _SLAB_ROWS), _SLAB_ROWS)]
            rows = change(plgpu.load(slab_smem, layout=_ROW_PIECES))
            self._put_live_rows(chunk.skip(first), rows, _ROW_PIECES)

    def _to_fp8(self, block: tuple[tuple[Tile, jax.Array], ...]) -> list[tuple[Tile, jax.Array]]:
        """Stores the scales of 128 columns, and returns their codes."""
        chunks, pieces = zip(*block, strict=True)
        if self.operands.columns % FP8_BLOCK:
            pieces = pieces[0], jnp.where(chunks[1].column < self.operands.columns, pieces[1], 0)
        scales = rounding.fp8_scales(rounding.largest_in_rows(pieces), self.rule)
        rows = chunks[0].row + plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=PER_ROW)
        place = lax.div(chunks[0].column, jnp.int32(FP8_BLOCK))
        ptx.put(self.out_gmem.scales, rows, place, values=scales, layout=PER_ROW)
        codes = (rounding.fp8_codes(piece, scales, plgpu.Layout.WGMMA) for piece in pieces)
        return list(zip(chunks, codes, strict=True))

    def _put_live_rows(self, chunk: Tile, values: jax.Array, layout: Layout) -> None:
        shape = values.shape
        row, column = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=layout) for i in (0, 1))
        row = jnp.where(row < chunk.live_rows, chunk.row + row, NOWHERE)
        values = values.astype(self.out_gmem.values.dtype)
        ptx.put(self.out_gmem.values, row, chunk.column + column, values=values, layout=layout)


def _round_mx(rows: jax.Array) -> jax.Array:
    return rounding.round_mx(rows.astype(jnp.float32), _ROW_PIECES)


def zero_rows(first: jax.Array | int, end: jax.Array | int, out_gmem: Ref) -> None:
    """The blocks share the rows among them."""
    vector = 16 // out_gmem.dtype.itemsize
    width = WARPGROUP * vector
    layout = strided(width, vector)
    zeros = full((width,), jnp.zeros((), out_gmem.dtype), layout)

    @pl.loop(first + lax.axis_index("block"), end, step=lax.axis_size("block"))
    def _(row: jax.Array) -> None:
        @pl.loop(0, out_gmem.shape[1], step=width)
        def _(column: jax.Array) -> None:
            ptx.put(out_gmem, row, column + iota(width, vector), values=zeros, layout=layout)
