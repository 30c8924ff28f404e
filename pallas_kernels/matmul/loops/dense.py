"""16-bit weights, which wgmma reads straight from shared memory."""

from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.common import SQUARE_TILING, Ref
from pallas_kernels.matmul.loops.base import MainLoop
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.pipeline import Pipeline
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.tactic import CHUNK, Tactic, chunks_of


class DenseLoop(MainLoop):
    @staticmethod
    def scratch(operands: Operands, tactic: Tactic) -> Any:
        assert tactic.depth == CHUNK
        shape = tactic.stages, CHUNK, len(operands.weights) * tactic.tile_columns
        return plgpu.SMEM(shape, operands.x.dtype, transforms=SQUARE_TILING)

    def copies(self, tile: Tile, depth: jax.Array, stage: jax.Array) -> Iterator[tuple[Ref, Ref]]:
        width = self.tactic.tile_columns
        for i, weights_gmem in enumerate(self.operands.weights):
            source = weights_gmem.at[tile.expert, pl.ds(depth, CHUNK), pl.ds(tile.column, width)]
            yield source, self.weights_smem.at[stage, :, pl.ds(i * width, width)]

    def multiply(
        self, pipeline: Pipeline, first_step: jax.Array, tile: Tile, consumer: jax.Array
    ) -> list[jax.Array]:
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

        def accumulate(step_in_tile: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            step = first_step + step_in_tile
            stage = pipeline.acquire(step)
            x_smem, weights_smem = pipeline.x_smem.at[stage, 0, rows], self.weights_smem.at[stage]
            totals = [
                ptx.wgmma(total, x_smem, weights_smem.at[:, span], swap=tactic.swap)
                for total, span in zip(totals, spans, strict=True)
            ]
            plgpu.wgmma_wait(len(totals))  # The step before this one has finished.
            # That step, plus a turn of the ring so that its number is never negative.
            pipeline.release(step + tactic.stages - 1, predicate=step_in_tile > 0)
            return totals

        zeros = [ptx.zero_accumulator(shape) for _ in spans]
        totals = ptx.finish_wgmma(lax.fori_loop(0, pipeline.steps, accumulate, zeros))
        pipeline.release(first_step + pipeline.steps - 1)
        return chunks_of(totals, axis=0 if tactic.swap else 1)
