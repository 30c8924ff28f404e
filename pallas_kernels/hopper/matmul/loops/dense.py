"""16-bit weights, which wgmma reads straight from shared memory."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import DENSE, Operands
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import ROW_TILING, SQUARE_TILING, SWIZZLE_ONLY
from pallas_kernels.hopper.matmul.epilogue import chunks_of
from pallas_kernels.hopper.matmul.loops.base import MainLoop
from pallas_kernels.hopper.matmul.ring import Copy
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic


class SixteenBitLoop(MainLoop):
    """Has TMA load unpadded groups too. It brings rows of the next group, which are not stored."""

    @staticmethod
    def copies_rows(operands: Operands, tactic: HopperTactic) -> bool:
        if operands.group_starts is None or operands.coding != DENSE:
            return not operands.is_padded
        # A short tile is mostly padding, and TMA's box must fit into the array.
        return tactic.is_short or operands.x.shape[0] < tactic.tile_rows

    def rows_of(self, stage: jax.Array, rows: Any) -> ptx.Shared:
        return ptx.Shared(self.x_smem.at[stage, 0, rows], self.x_tiling(self.operands, self.tactic))


class DenseLoop(SixteenBitLoop):
    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        assert (tactic.depth, tactic.trades) == (CHUNK, False)
        shape = tactic.stages, CHUNK, len(operands.weights) * tactic.tile_columns
        return plgpu.SMEM(shape, operands.x.dtype, transforms=SQUARE_TILING)

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        width = self.tactic.tile_columns
        for i, weights_gmem in enumerate(self.operands.weights):
            source = weights_gmem.at[tile.expert, pl.ds(offset, CHUNK), pl.ds(tile.column, width)]
            yield source, self.weights_smem.at[stage, :, pl.ds(i * width, width)]

    def columns_of(self, stage: jax.Array, span: Any) -> ptx.Shared:
        return ptx.Shared(self.weights_smem.at[stage, :, span], SQUARE_TILING)

    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        tactic, matrices = self.tactic, len(self.operands.weights)
        width = tactic.consumer_columns
        if tactic.swap:
            rows, shape = pl.ds(0, tactic.tile_rows), (width, tactic.tile_rows)
            spans = [
                pl.ds(j * tactic.tile_columns + consumer * width, width) for j in range(matrices)
            ]
        else:  # One wide wgmma for all matrices reads the rows from shared memory only once.
            rows, shape = pl.ds(consumer * CHUNK, CHUNK), (CHUNK, matrices * width)
            spans = [pl.ds(0, matrices * width)]

        def start(total: jax.Array, stage: jax.Array, span: Any) -> jax.Array:
            x, weights = self.rows_of(stage, rows), self.columns_of(stage, span)
            return ptx.wgmma(total, weights.T, x.T) if tactic.swap else ptx.wgmma(total, x, weights)

        totals = self.ring.accumulate(first_step, self.steps, shape, spans, start)
        return chunks_of(totals, axis=0 if tactic.swap else 1)


class UnevenLoop(DenseLoop):
    """For a K or N that is no multiple of 64, which Mosaic cannot tile.

    It copies one square at a time, and TMA fills what lies past the edge with zeros.
    """

    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        squares = len(operands.weights) * tactic.tile_columns // CHUNK
        shape = tactic.stages, 1, squares, CHUNK, CHUNK
        return plgpu.SMEM(shape, operands.x.dtype, transforms=SWIZZLE_ONLY)

    @staticmethod
    def copies_per_buffer(operands: Operands, tactic: HopperTactic) -> int:
        return len(operands.weights) * tactic.tile_columns // CHUNK

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        starts = range(0, self.tactic.tile_columns, CHUNK)
        for i, (weights_gmem, start) in enumerate(itertools.product(self.operands.weights, starts)):
            at = tile.expert, pl.ds(offset, CHUNK), pl.ds(tile.column + start, CHUNK)
            yield weights_gmem.at[at], self.weights_smem.at[stage, 0, i]

    def columns_of(self, stage: jax.Array, span: Any) -> ptx.Shared:
        squares = pl.ds(lax.div(jnp.int32(span.start), jnp.int32(CHUNK)), span.size // CHUNK)
        return ptx.Shared(self.weights_smem.at[stage, :, squares], SWIZZLE_ONLY)


class TransposedLoop(SixteenBitLoop):
    """Multiplies by one `Transposed` matrix, as it lies in memory."""

    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        assert (len(operands.weights), tactic.depth) == (1, CHUNK)
        shape = tactic.stages, tactic.tile_columns, CHUNK
        return plgpu.SMEM(shape, operands.x.dtype, transforms=ROW_TILING)

    @staticmethod
    def copies(operands: Operands) -> int:
        """Of the weights, in each step."""
        return 1

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        (weights,), columns = self.operands.weights, pl.ds(tile.column, self.tactic.tile_columns)
        source = weights.matrices.at[tile.expert, columns, pl.ds(offset, CHUNK)]
        yield source, self.weights_smem.at[stage, : self.tactic.tile_columns]

    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        tactic, height, width = self.tactic, self.tactic.consumer_rows, self.tactic.consumer_columns

        def start(total: jax.Array, stage: jax.Array, _: None) -> jax.Array:
            x = self.rows_of(stage, pl.ds(0 if tactic.swap else consumer * CHUNK, height))
            columns = pl.ds(consumer * width if tactic.swap else 0, width)
            weights = ptx.Shared(self.weights_smem.at[stage, columns], ROW_TILING)
            return ptx.wgmma(total, weights, x.T) if tactic.swap else ptx.wgmma(total, x, weights.T)

        shape = (width, height) if tactic.swap else (height, width)
        totals = self.ring.accumulate(first_step, self.steps, shape, [None], start)
        return chunks_of(totals, axis=0 if tactic.swap else 1)
