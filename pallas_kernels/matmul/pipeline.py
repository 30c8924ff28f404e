"""The ring of shared-memory stages, and its producer.

A block's steps are numbered across all its tiles, so the producer runs ahead into the next tile
while the consumers store the last one.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.common import SWIZZLE_BYTES, Ref, iota, row_tiling, strided
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.schedule import Schedule, Tile
from pallas_kernels.matmul.tactic import Tactic

# For a tile, a depth and a stage: the (source, target) of each copy that brings in weights.
type WeightCopies = Callable[[Tile, jax.Array, jax.Array], Iterable[tuple[Ref, Ref]]]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    operands: Operands
    tactic: Tactic
    x_smem: Ref  # [stages, parts, tile_rows, 128 bytes]; the parts lie side by side in `x`.
    filled: Ref  # Keeps consumers from reading a stage that is still loading.
    emptied: Ref  # Keeps the producer from overwriting a stage that wgmma still reads.

    @staticmethod
    def scratch(operands: Operands, tactic: Tactic, weight_copies: int) -> dict[str, Any]:
        stages, dtype = tactic.stages, operands.x.dtype
        width = SWIZZLE_BYTES // dtype.itemsize
        parts = tactic.depth // width
        arrivals = weight_copies + (1 if operands.copies_rows else parts)
        x_shape = stages, parts, tactic.tile_rows, width
        return {
            "x_smem": plgpu.SMEM(x_shape, dtype, transforms=row_tiling(dtype)),
            "filled": plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages),
            "emptied": plgpu.Barrier(num_arrivals=tactic.consumers, num_barriers=stages),
        }

    @property
    def steps(self) -> int:
        """Steps per tile. Where the last one passes the end of `x`, it reads zeros."""
        return pl.cdiv(self.operands.x.shape[1], self.tactic.depth)

    def _stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.tactic.stages))

    def acquire(self, step: jax.Array) -> jax.Array:
        """A consumer waits for `step` to be loaded, and learns its stage."""
        stage = self._stage(step)
        plgpu.barrier_wait(self.filled.at[stage])
        if self.operands.copies_rows:
            ptx.fence_copied_rows()
        return stage

    def release(self, step: jax.Array, predicate: jax.Array | None = None) -> None:
        """A consumer has finished reading `step`."""
        plgpu.barrier_arrive(self.emptied.at[self._stage(step)], predicate=predicate)

    def produce(self, schedule: Schedule, weight_copies: WeightCopies) -> None:
        """Loads the rows and weights of every tile of this block."""
        x_gmem, tactic, tiles = self.operands.x, self.tactic, schedule.tile_count()
        _, parts, _, width = self.x_smem.shape
        # Copied rows cannot signal a barrier themselves. The producer does it for them, some
        # steps later, when they have most likely landed. Any lag over stages - 2 would deadlock.
        lag = tactic.stages // 2

        @pl.loop(0, tiles)
        def _(i: jax.Array) -> None:
            tile = schedule.tile(i)
            rows = self._source_rows(tile) if self.operands.copies_rows else None

            @pl.loop(0, self.steps)
            def _(step_in_tile: jax.Array) -> None:
                step, depth = i * self.steps + step_in_tile, step_in_tile * tactic.depth
                stage = self._stage(step)
                pl.when(step >= tactic.stages)(lambda: self._wait_emptied(step))
                for source, target in weight_copies(tile, depth, stage):
                    # TMA fills what lies past an array's edge with zeros.
                    plgpu.copy_gmem_to_smem(source, target, self.filled.at[stage])
                if rows is None:
                    for part in range(parts):
                        columns = pl.ds(depth + part * width, width)
                        source = x_gmem.at[pl.ds(tile.row, tactic.tile_rows), columns]
                        target = self.x_smem.at[stage, part]
                        plgpu.copy_gmem_to_smem(source, target, self.filled.at[stage])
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
        offsets = lax.div(iota(size), jnp.int32(ptx.THREADS_PER_ROW))
        return self.operands.source_rows(tile, offsets, strided(size))
