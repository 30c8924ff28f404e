"""The activation gradient's loop, whose ring also serves its epilogue.

After a tile's last product come more steps, each with 64 columns of the saved arguments. The
consumers overwrite those with their results, and store them from there.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Operands, Ref
from pallas_kernels.hopper.common import ROW_TILING
from pallas_kernels.hopper.matmul.loops.decoding import DecodingLoop
from pallas_kernels.hopper.matmul.loops.dense import TransposedLoop
from pallas_kernels.hopper.matmul.ring import Ring
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.store import send_chunk
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic


class SavedLoop(TransposedLoop):
    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        height = max(tactic.tile_columns, len(operands.saved) * tactic.tile_rows)
        return plgpu.SMEM((tactic.stages, height, CHUNK), operands.x.dtype, transforms=ROW_TILING)

    @classmethod
    def scratch(cls, operands: Operands, tactic: HopperTactic, out_dtypes: Any) -> dict[str, Any]:
        scratch = super().scratch(operands, tactic, out_dtypes)
        copies = max(cls.copies(operands), len(operands.saved) * tactic.row_shares) + 1
        barriers = Ring.barriers(tactic.stages, copies, tactic.consumers)
        return scratch | {"staging_smem": None, "barriers": barriers}

    @property
    def missing_copies(self) -> int:
        return max(
            0, len(self.operands.saved) * self.tactic.row_shares - self.copies(self.operands)
        )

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
            columns = pl.ds(tile.column + i * CHUNK, CHUNK)
            tiles = [
                (
                    gmem.at[self.rows_in(gmem, share), columns],
                    self.weights_smem.at[stage, pl.ds(j * height + rows.start, CHUNK)],
                )
                for j, gmem in enumerate(self.operands.saved)
                for share, rows in self.shares(tile)
            ]
            self.ring.fill(step, tiles, missing=max(0, self.copies(self.operands) - len(tiles)))

    def outlet(self, first_step: jax.Array, consumer: jax.Array) -> Any:
        return functools.partial(self._rewrite_saved, first_step, consumer)

    def _rewrite_saved(
        self,
        first_step: jax.Array,
        consumer: jax.Array,
        share: Tile,
        change: Callable[[int, list[jax.Array]], list[jax.Array]],
        outs_gmem: list[Ref],
        afterwards: Callable[[int, list[Ref]], None],
    ) -> None:
        """Stores `change(i, saved)` for each chunk i. It returns one array more than it takes.

        `afterwards` may read the buffers that hold those.
        """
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
            for smem, out_gmem in zip(buffers_smem, outs_gmem, strict=True):
                send_chunk(smem, out_gmem, share.row_in(out_gmem), share.column + i * CHUNK)
            afterwards(i, buffers_smem)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.ring.release(first_step + count - 1)


class SavedDecodingLoop(SavedLoop, DecodingLoop):
    """The weights are decoded into the buffers that later steps fill with the saved arguments."""
