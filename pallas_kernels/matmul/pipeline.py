"""The ring of shared-memory stages: its producer, and the consumers' main loop.

A block's steps are numbered across all its tiles, so the producer runs ahead into the next tile
while the consumers store the last one.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.common import NOWHERE, ROW_TILING, SQUARE_TILING, Ref, iota, strided
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.schedule import Schedule, Tile
from pallas_kernels.matmul.tactic import CHUNK, Tactic


@dataclasses.dataclass(frozen=True)
class Pipeline:
    operands: Operands
    tactic: Tactic
    x_smem: Ref  # [stages, tile_rows, 64]
    weights_smem: Ref  # [stages, 64, matrices * tile_columns]
    filled: Ref  # Keeps consumers from reading a stage that is still loading.
    emptied: Ref  # Keeps the producer from overwriting a stage that wgmma still reads.

    @staticmethod
    def scratch(operands: Operands, tactic: Tactic) -> dict[str, Any]:
        stages, matrices, dtype = tactic.stages, len(operands.weights), operands.x.dtype
        weights_shape = stages, CHUNK, matrices * tactic.tile_columns
        return {
            "x_smem": plgpu.SMEM((stages, tactic.tile_rows, CHUNK), dtype, transforms=ROW_TILING),
            "weights_smem": plgpu.SMEM(weights_shape, dtype, transforms=SQUARE_TILING),
            "filled": plgpu.Barrier(num_arrivals=matrices + 1, num_barriers=stages),
            "emptied": plgpu.Barrier(num_arrivals=tactic.consumers, num_barriers=stages),
        }

    @property
    def steps(self) -> int:
        """Steps per tile."""
        return self.operands.x.shape[1] // CHUNK

    def _stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.tactic.stages))

    def produce(self, schedule: Schedule) -> None:
        """Loads the rows and weights of every tile of this block."""
        x_gmem, tactic, tiles = self.operands.x, self.tactic, schedule.tile_count()
        # Copied rows cannot signal a barrier themselves. The producer does it for them, some
        # steps later, when they have most likely landed. Any lag over stages - 2 would deadlock.
        lag = tactic.stages // 2

        @pl.loop(0, tiles)
        def _(i: jax.Array) -> None:
            tile = schedule.tile(i)
            rows = self._source_rows(tile) if self.operands.copies_rows else None

            @pl.loop(0, self.steps)
            def _(step_in_tile: jax.Array) -> None:
                step, depth = i * self.steps + step_in_tile, step_in_tile * CHUNK
                stage = self._stage(step)
                pl.when(step >= tactic.stages)(lambda: self._wait_emptied(step))
                self._load_weights(tile, depth, stage)
                if rows is None:
                    source = x_gmem.at[pl.ds(tile.row, tactic.tile_rows), pl.ds(depth, CHUNK)]
                    plgpu.copy_gmem_to_smem(source, self.x_smem.at[stage], self.filled.at[stage])
                else:
                    ptx.copy_rows(x_gmem, rows, depth, self.x_smem.at[stage])
                    ptx.wait_copied_rows(lag)
                    pl.when(step >= lag)(lambda: self._announce(step - lag))

        end = tiles * self.steps
        if self.operands.copies_rows:
            ptx.wait_copied_rows(0)
            pl.loop(jnp.maximum(end - lag, 0), end)(self._announce)
        # Pallas requires that every phase of a barrier is awaited.
        pl.loop(jnp.maximum(end - tactic.stages, 0), end)(self._wait_emptied)

    def _wait_emptied(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.emptied.at[self._stage(step)])

    def _announce(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.filled.at[self._stage(step)])

    def _source_rows(self, tile: Tile) -> jax.Array:
        """The rows of `x` that `tile` reads, as `ptx.copy_rows` takes them."""
        size = self.tactic.tile_rows * ptx.THREADS_PER_ROW
        offset = lax.div(iota(size), jnp.int32(ptx.THREADS_PER_ROW))
        if (starts_gmem := self.operands.group_starts) is not None:
            rows = starts_gmem[tile.expert] + tile.row_in_expert + offset
        else:
            rows = ptx.take(self.operands.gather, tile.row + offset, layout=strided(size))
        return jnp.where(offset < tile.live_rows, rows, NOWHERE)

    def _load_weights(self, tile: Tile, depth: jax.Array, stage: jax.Array) -> None:
        width = self.tactic.tile_columns
        for i, weights_gmem in enumerate(self.operands.weights):
            # TMA fills columns past the matrix's edge with zeros.
            source = weights_gmem.at[tile.expert, pl.ds(depth, CHUNK), pl.ds(tile.column, width)]
            target = self.weights_smem.at[stage, :, pl.ds(i * width, width)]
            plgpu.copy_gmem_to_smem(source, target, self.filled.at[stage])

    def multiply(self, i: jax.Array, consumer: jax.Array) -> list[jax.Array]:
        """Returns this consumer's share of tile i, per matrix; transposed if the tactic swaps."""
        tactic, matrices = self.tactic, len(self.operands.weights)
        width, first_step = tactic.consumer_columns, i * self.steps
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
            stage = self._stage(step)
            plgpu.barrier_wait(self.filled.at[stage])
            if self.operands.copies_rows:
                ptx.fence_copied_rows()
            x_smem, weights_smem = self.x_smem.at[stage, rows], self.weights_smem.at[stage]
            totals = [
                ptx.wgmma(total, x_smem, weights_smem.at[:, span], swap=tactic.swap)
                for total, span in zip(totals, spans, strict=True)
            ]
            plgpu.wgmma_wait(len(totals))  # The step before this one has finished.
            previous = self._stage(step + tactic.stages - 1)
            plgpu.barrier_arrive(self.emptied.at[previous], predicate=step_in_tile > 0)
            return totals

        zeros = [ptx.zero_accumulator(shape) for _ in spans]
        totals = ptx.finish_wgmma(lax.fori_loop(0, self.steps, accumulate, zeros))
        plgpu.barrier_arrive(self.emptied.at[self._stage(first_step + self.steps - 1)])
        if tactic.swap:
            return totals
        return [totals[0][:, j * width : (j + 1) * width] for j in range(matrices)]
