"""The ring of shared-memory stages between a block's producer and its consumers.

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

from pallas_kernels.contract import Ref
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.matmul.tactic import HopperTactic

type Copy = tuple[Ref, Ref]  # A source in global memory, and a target in shared memory.


@dataclasses.dataclass(frozen=True)
class Ring:
    stages: int
    copies_rows: bool  # Whether a step may have a `ptx.copy_rows`, beside its TMA copies.
    filled: Ref  # Keeps consumers from reading a stage that is still loading.
    emptied: Ref  # Keeps the producer from overwriting a stage that wgmma still reads.
    # What `accumulate` does while a tile's i-th step is being multiplied.
    meanwhile: Callable[[jax.Array], None] = lambda i: None

    @staticmethod
    def barriers(stages: int, copies: int, consumers: int) -> dict[str, Any]:
        """For steps of `copies` copies each, of either kind."""
        return {
            "filled": plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            "emptied": plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        }

    def stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.stages))

    def fill(
        self,
        step: jax.Array,
        copies: Iterable[Copy],
        rows: tuple[Any, ...] | None = None,
        streamed: Iterable[Copy] = (),
        missing: int = 0,
    ) -> None:
        """The producer starts a step's copies.

        `rows` has the arguments of `ptx.copy_rows`. `streamed` are copies that L2 need not keep.
        `missing` is how many fewer copies this step has than the barriers count on.
        """
        pl.when(step >= self.stages)(lambda: self._wait_emptied(step))
        filled = self.filled.at[self.stage(step)]
        for source, target in streamed:
            ptx.stream_to_smem(source, target, filled)
        for source, target in copies:  # TMA fills what lies past an array's edge with zeros.
            plgpu.copy_gmem_to_smem(source, target, filled)
        for _ in range(missing):
            plgpu.barrier_arrive(filled)
        if rows is not None:
            ptx.copy_rows(*rows)
        if self.copies_rows:
            ptx.arrive_after_copied_rows(filled)

    def close(self, steps: jax.Array) -> None:
        """The producer has started all its `steps`."""
        # Pallas requires that every phase of a barrier is awaited.
        pl.loop(jnp.maximum(steps - self.stages, 0), steps)(self._wait_emptied)

    def acquire(self, step: jax.Array) -> jax.Array:
        """A consumer waits for `step` to be loaded, and learns its stage."""
        stage = self.stage(step)
        plgpu.barrier_wait(self.filled.at[stage])
        if self.copies_rows:
            ptx.fence_copied_rows()
        return stage

    def release(self, step: jax.Array, predicate: jax.Array | None = None) -> None:
        """A consumer has finished reading `step`."""
        plgpu.barrier_arrive(self.emptied.at[self.stage(step)], predicate=predicate)

    def release_before(self, first_step: jax.Array, i: jax.Array | int) -> None:
        """A consumer has finished reading the step before a tile's i-th, if there is one."""
        # A turn of the ring keeps the step's number from being negative.
        self.release(first_step + i + (self.stages - 1), predicate=jnp.int32(i) > 0)

    def accumulate(
        self,
        first_step: jax.Array,
        steps: jax.Array | int,
        shape: tuple[int, int],
        parts: list[Any],
        start: Callable[[jax.Array, jax.Array, Any], jax.Array],
    ) -> list[jax.Array]:
        """A consumer sums over steps, into a total of `shape` for each of `parts`.

        `start(total, stage, part)` starts one wgmma group.
        """

        def add(i: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            stage = self.acquire(first_step + i)
            totals = [start(total, stage, part) for total, part in zip(totals, parts, strict=True)]
            plgpu.wgmma_wait(len(totals))  # The step before this one has finished.
            self.release_before(first_step, i)
            self.meanwhile(i)
            return totals

        zeros = [ptx.zero_accumulator(shape) for _ in parts]
        totals = ptx.finish_wgmma(lax.fori_loop(0, steps, add, zeros))
        self.release_before(first_step, steps)
        return totals

    def _wait_emptied(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.emptied.at[self.stage(step)])


def specialize(
    produce: Callable[[], None], consume: Callable[[], Any], tactic: HopperTactic
) -> None:
    """Runs `consume` on the first warpgroups, and `produce` on the last."""
    # Three warpgroups start with 168 registers a thread. The producer gives up what it can spare.
    kept = tactic.producer_registers
    given = (3 * 168 - kept) // 2

    def producer() -> None:
        if tactic.consumers == 2:
            plgpu.set_max_registers(kept, action="decrease")
        produce()

    def consumer() -> None:
        if tactic.consumers == 2:
            plgpu.set_max_registers(given, action="increase")
        consume()
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the TMA stores that read it.

    # Pallas lowers the false branch twice, so that is the small one.
    lax.cond(lax.axis_index("warpgroup") != tactic.consumers, consumer, producer)
