"""The activation gradient's loop, whose ring also serves its epilogue.

After a tile's last product come more steps, each with 64 columns of the saved arguments. The
consumers overwrite those with their results, and store them from there.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Operands, Ref
from pallas_kernels.hopper.common import ROW_TILING
from pallas_kernels.hopper.matmul.loops.dense import TransposedLoop
from pallas_kernels.hopper.matmul.ring import Copy
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic


class SavedLoop(TransposedLoop):
    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        height = max(tactic.tile_columns, len(operands.saved) * tactic.tile_rows)
        return plgpu.SMEM((tactic.stages, height, CHUNK), operands.x.dtype, transforms=ROW_TILING)

    @staticmethod
    def copies_per_buffer(operands: Operands, tactic: HopperTactic) -> int:
        return len(operands.saved)

    @classmethod
    def scratch(cls, operands: Operands, tactic: HopperTactic, out_dtype: Any) -> dict[str, Any]:
        return super().scratch(operands, tactic, out_dtype) | {"staging_smem": None}

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        """In as many pieces as a later step has, since a barrier counts the copies."""
        (weights,), width = self.operands.weights, self.tactic.tile_columns
        piece = width // len(self.operands.saved)
        for first in range(0, width, piece):
            at = tile.expert, pl.ds(tile.column + first, piece), pl.ds(offset, CHUNK)
            yield weights.matrices.at[at], self.weights_smem.at[stage, pl.ds(first, piece)]

    @property
    def ring_steps(self) -> int:
        return self.steps + self.tactic.tile_columns // CHUNK

    def load(self, first_step: jax.Array, tile: Tile) -> None:
        super().load(first_step, tile)
        # The steps below copy no rows. Only a ring that gathers them still gets all its arrivals.
        assert self.ring.copies_rows
        height = self.tactic.tile_rows

        @pl.loop(0, self.tactic.tile_columns // CHUNK)
        def _(i: jax.Array) -> None:
            step = first_step + self.steps + i
            stage = self.ring.stage(step)
            at = pl.ds(tile.row, height), pl.ds(tile.column + i * CHUNK, CHUNK)
            tiles = [
                (saved_gmem.at[at], self.weights_smem.at[stage, pl.ds(j * height, height)])
                for j, saved_gmem in enumerate(self.operands.saved)
            ]
            self.ring.fill(step, tiles)

    def outlet(self, first_step: jax.Array, consumer: jax.Array) -> Any:
        return functools.partial(self._rewrite_saved, first_step, consumer)

    def _rewrite_saved(
        self,
        first_step: jax.Array,
        consumer: jax.Array,
        share: Tile,
        change: Callable[[int, list[jax.Array]], list[jax.Array]],
        outs_gmem: list[Ref],
    ) -> None:
        """Stores `change(i, saved)` for each chunk i. It returns one array more than it takes."""
        own_rows, first_step = consumer * CHUNK, first_step + self.steps
        for i in range(count := self.tactic.tile_columns // CHUNK):
            # Otherwise every chunk's addresses are worked out ahead, and spill.
            stage = lax.optimization_barrier(self.ring.acquire(first_step + i))
            buffers_smem = [
                self.weights_smem.at[stage, pl.ds(j * self.tactic.tile_rows + own_rows, CHUNK)]
                for j in range(len(self.operands.saved))
            ]
            saved = [plgpu.load(smem, layout=plgpu.Layout.WGMMA) for smem in buffers_smem]
            buffers_smem.append(self.x_smem.at[stage, 0, pl.ds(own_rows, CHUNK)])
            for smem, values in zip(buffers_smem, change(i, saved), strict=True):
                smem[...] = values.astype(smem.dtype)
            if i:  # The stores of the chunk before must have read their stage.
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                self.ring.release(first_step + i - 1)
            plgpu.commit_smem()
            at = pl.ds(share.row, CHUNK), pl.ds(share.column + i * CHUNK, CHUNK)
            for smem, out_gmem in zip(buffers_smem, outs_gmem, strict=True):
                plgpu.copy_smem_to_gmem(smem, out_gmem.at[at])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.ring.release(first_step + count - 1)
