"""Lets two consumers that have each summed one matrix end up with half the rows of both.

An activation needs its arguments in the same thread. A consumer that summed both matrices would
have registers for only half as many rows, and each decoded weight would serve only those.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import row_tiling
from pallas_kernels.hopper.matmul.tactic import CHUNK, TRADE_SHAPE


class Trade(NamedTuple):
    pieces_smem: Ref  # Two in turn for each consumer, so that one barrier for a piece is enough.
    offered: Ref

    @classmethod
    def scratch(cls) -> Any:
        pieces = plgpu.SMEM(TRADE_SHAPE, jnp.float32, transforms=row_tiling("f4", TRADE_SHAPE[-1]))
        return cls(pieces, plgpu.Barrier(num_arrivals=2))

    def __call__(self, total: jax.Array, consumer: jax.Array) -> list[jax.Array]:
        """From [64 columns, rows] of matrix `consumer`, to that half of each matrix's rows."""
        half, (_, turns, _, rows) = total.shape[1] // 2, TRADE_SHAPE
        assert (len(total), half % (turns * rows)) == (CHUNK, 0)
        is_first, pairs = consumer == 0, []
        for i, start in enumerate(range(0, half, rows)):
            low, high = (total[:, at : at + rows] for at in (start, start + half))
            self.pieces_smem[consumer, i % turns] = jnp.where(is_first, high, low)
            plgpu.barrier_arrive(self.offered)
            plgpu.barrier_wait(self.offered)
            theirs_smem = self.pieces_smem.at[1 - consumer, i % turns]
            theirs = plgpu.load(theirs_smem, layout=plgpu.Layout.WGMMA)
            pairs.append((jnp.where(is_first, low, theirs), jnp.where(is_first, theirs, high)))
        return [jnp.concatenate(pieces, 1) for pieces in zip(*pairs, strict=True)]
