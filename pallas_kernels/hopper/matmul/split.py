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

from pallas_kernels.contract import Ref, shaped
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import NOWHERE
from pallas_kernels.hopper.launch import MEMBER
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic

# Tiles alternate between two buffers and barriers, so that a block may write its next sums while
# the first block still reads the last ones.
_TURNS = 2
_LAYOUT = plgpu.Layout.WGMMA


@dataclasses.dataclass(frozen=True)
class Split:
    tactic: HopperTactic
    consumer: jax.Array
    partials_gmem: Ref
    written: Ref  # Keeps the first block from reading sums that have not arrived.
    has_shared: bool  # Whether the kernel has a second copy of its code, for a shared expert.

    @staticmethod
    def partials(tactic: HopperTactic, matrices: int, clusters: int) -> Any:
        chunks = matrices * tactic.consumer_columns // CHUNK
        senders = clusters * tactic.consumers * _TURNS * (tactic.split_k - 1)
        return (
            shaped((senders, chunks, CHUNK, tactic.consumer_rows), jnp.float32) if senders else None
        )

    @staticmethod
    def barrier(tactic: HopperTactic) -> Any:
        if tactic.split_k == 1:
            return None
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
        if self.tactic.split_k == 1:
            then(products)
            return
        member, turn = lax.axis_index(MEMBER), lax.rem(i, jnp.int32(_TURNS))
        shape = products[0].shape

        @pl.when(member > 0)
        def _send() -> None:
            for j, values in enumerate(products):
                at = self._places(turn, member, j, tile, shape)
                ptx.put(self.partials_gmem, *at, values=values, layout=_LAYOUT)

        # One thread arrives for all: for the sums just sent, or for those read at the last tile.
        ptx.fence_cluster()
        plgpu.barrier_arrive(self.written.at[turn])
        plgpu.barrier_wait(self.written.at[turn])

        chunks_in_flight = 1 if self.has_shared and not self.tactic.swap else 2  # More would spill.

        def add(sender: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            for j in range(len(totals)):
                if j and j % chunks_in_flight == 0:
                    totals = ptx.not_before_here(totals)
                at = self._places(turn, sender, j, tile, shape)
                totals[j] += ptx.take(self.partials_gmem, *at, layout=_LAYOUT)
            return totals

        @pl.when(member == 0)
        def _receive() -> None:
            ptx.fence_cluster()  # Or the loads below could see sums from before the barrier.
            # Unrolled, the loop would mix with the epilogue, and spill.
            members = lax.optimization_barrier(jnp.int32(self.tactic.split_k))
            then(lax.fori_loop(1, members, add, products))

    def _places(
        self, turn: jax.Array, sender: jax.Array, chunk: int, tile: Tile, shape: tuple[int, ...]
    ) -> tuple[jax.Array, ...]:
        """Indices into `partials_gmem`."""
        tactic = self.tactic
        own = (lax.axis_index("block") * tactic.consumers + self.consumer) * _TURNS + turn
        down, across = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=_LAYOUT) for i in (0, 1))
        if not tactic.swap:  # Most of its rows are padding.
            down = jnp.where(self.consumer * CHUNK + down < tile.live_rows, down, NOWHERE)
        return own * (tactic.split_k - 1) + sender - 1, jnp.int32(chunk), down, across
