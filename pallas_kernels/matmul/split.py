"""Split-K: the blocks of a cluster each sum a share of a tile's inputs, and the first adds up.

The partial sums travel through L2, and are added in a fixed order.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.common import NOWHERE, Ref, shaped
from pallas_kernels.launch import MEMBER
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.tactic import CHUNK, Tactic

# Tiles alternate between two buffers and barriers, so that a block may write its next sums while
# the first block still reads the last ones.
_TURNS = 2
_LAYOUT = plgpu.Layout.WGMMA


@dataclasses.dataclass(frozen=True)
class Split:
    tactic: Tactic
    consumer: jax.Array
    partials_gmem: Ref
    written: Ref  # Keeps the first block from reading sums that have not arrived.

    @staticmethod
    def partials(tactic: Tactic, matrices: int, clusters: int) -> Any:
        chunks = matrices * tactic.consumer_columns // CHUNK
        senders = clusters * tactic.consumers * _TURNS * (tactic.split_k - 1)
        return shaped((senders, chunks, CHUNK, tactic.consumer_rows), jnp.float32)

    @staticmethod
    def barrier(tactic: Tactic) -> Any:
        return plgpu.ClusterBarrier(
            collective_axes=(MEMBER,), num_arrivals=tactic.consumers, num_barriers=_TURNS
        )

    def add_up(
        self,
        i: jax.Array,
        tile: Tile,
        products: list[jax.Array],
        then: Callable[[list[jax.Array]], None],
    ) -> None:
        """For the cluster's i-th tile. Only its first block calls `then`, with the whole sums."""
        tactic, member, turn = self.tactic, lax.axis_index(MEMBER), lax.rem(i, jnp.int32(_TURNS))
        own = (lax.axis_index("block") * tactic.consumers + self.consumer) * _TURNS + turn
        first_sender = own * (tactic.split_k - 1)
        shape = products[0].shape
        down, across = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=_LAYOUT) for i in (0, 1))
        if not tactic.swap:  # Most of its rows are padding.
            down = jnp.where(self.consumer * CHUNK + down < tile.live_rows, down, NOWHERE)

        @pl.when(member > 0)
        def _send() -> None:
            for j, values in enumerate(products):
                at = first_sender + member - 1, jnp.int32(j), down, across
                ptx.put(self.partials_gmem, *at, values=values, layout=_LAYOUT)
            ptx.fence_cluster()

        plgpu.barrier_arrive(self.written.at[turn])
        plgpu.barrier_wait(self.written.at[turn])

        @pl.when(member == 0)
        def _receive() -> None:
            ptx.fence_cluster()
            totals = list(products)
            for sender in range(tactic.split_k - 1):
                for j in range(len(totals)):
                    at = first_sender + sender, jnp.int32(j), down, across
                    totals[j] += ptx.take(self.partials_gmem, *at, layout=_LAYOUT)
            then(totals)
