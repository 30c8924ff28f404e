"""What every main loop has: its buffers, and the producer that fills them."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import OneToken, Operands, Ref
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import NOWHERE, SWIZZLE_BYTES, SWIZZLE_ONLY, Layout, row_tiling
from pallas_kernels.hopper.launch import MEMBER
from pallas_kernels.hopper.matmul.ring import Copy, Ring
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.store import Staging
from pallas_kernels.hopper.matmul.tactic import HopperTactic


@dataclasses.dataclass(frozen=True)
class MainLoop(abc.ABC):
    operands: Operands
    tactic: HopperTactic
    ring: Ring
    x_smem: Ref  # [stages, parts, tile_rows, 128 bytes]; the parts lie side by side in `x`.
    weights_smem: Any  # References, in the shape of what `weights_scratch` returned.
    staging_smem: dict[str, Ref]

    @staticmethod
    def prepare(operands: Operands) -> Operands:
        """Before the launch, brings arrays into the shape or order that the loop reads."""
        return operands

    @staticmethod
    @abc.abstractmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        """A pytree of buffers for all stages."""

    @staticmethod
    def copies_rows(operands: Operands, tactic: HopperTactic) -> bool:
        """Whether `x` is read row by row, because its tiles are not where TMA can fetch them."""
        return not operands.is_padded

    @classmethod
    def x_tiling(cls, operands: Operands, tactic: HopperTactic) -> tuple[Any, ...]:
        """Tiling moves no byte of a stage, but with it TMA can only start at every eighth row."""
        starts_anywhere = not (operands.is_padded or cls.copies_rows(operands, tactic))
        return SWIZZLE_ONLY if starts_anywhere else row_tiling(operands.x.dtype)

    @staticmethod
    def copies_per_buffer(operands: Operands, tactic: HopperTactic) -> int:
        """In each step."""
        return len(operands.weights)

    @abc.abstractmethod
    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        """For the step that starts `offset` inputs along K."""

    @abc.abstractmethod
    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        """This consumer's share of a tile, matrix by matrix, in float32 chunks of 64 columns.

        The chunks are transposed if the tactic swaps.
        """

    @classmethod
    def scratch(cls, operands: Operands, tactic: HopperTactic, out_dtypes: Any) -> dict[str, Any]:
        dtype, weights = operands.x.dtype, cls.weights_scratch(operands, tactic)
        width = SWIZZLE_BYTES // dtype.itemsize
        parts = tactic.depth // width
        # Mosaic hides from TMA an axis that is just one part long, so a second would not be zero.
        assert parts == 1 or operands.x.shape[1] > width
        x_shape = tactic.stages, parts, tactic.tile_rows, width
        copies = cls.copies_per_buffer(operands, tactic) * len(jax.tree.leaves(weights))
        copies += 1 if cls.copies_rows(operands, tactic) else parts * tactic.row_shares
        return {
            "x_smem": plgpu.SMEM(x_shape, dtype, transforms=cls.x_tiling(operands, tactic)),
            "weights_smem": weights,
            "staging_smem": Staging.scratch(tactic, out_dtypes),
            "barriers": Ring.barriers(tactic.stages, copies, tactic.consumers),
        }

    @property
    def steps(self) -> int:
        """This block's steps per tile. Where the last one passes the end of `x`, it reads zeros."""
        per_term = pl.cdiv(self.operands.x.shape[1], self.tactic.depth)
        assert per_term % self.tactic.split_k == 0
        return len(self.operands.terms) * per_term // self.tactic.split_k

    @property
    def skipped_steps(self) -> jax.Array | int:
        """Those that a split leaves to the cluster's earlier blocks."""
        return lax.axis_index(MEMBER) * self.steps if self.tactic.split_k > 1 else 0

    @property
    def ring_steps(self) -> int:
        """`steps`, and any that serve the epilogue."""
        return self.steps

    @property
    def missing_copies(self) -> int:
        """How many more copies the steps that serve the epilogue have."""
        return 0

    def source_rows(self, tile: Tile, offsets: jax.Array, layout: Layout) -> jax.Array:
        """The rows of `x` that these rows of `tile` read, or `NOWHERE` for padding."""
        if isinstance(gather := self.operands.gather, OneToken):
            rows = offsets  # Only the first is live.
        elif gather is not None:
            rows = ptx.take(gather, tile.row + offsets, layout=layout)
        else:
            rows = tile.row + offsets
        return jnp.where(offsets < tile.live_rows, rows, NOWHERE)

    def shares(self, tile: Tile) -> list[tuple[Tile, Any]]:
        """Each consumer's rows, unless they all have the same; and where those lie in a stage."""
        height = self.tactic.consumer_rows
        return [
            (tile.skip(i * height), pl.ds(i * height, height))
            for i in range(self.tactic.row_shares)
        ]

    def rows_in(self, gmem: Ref, share: Tile) -> Any:
        step = 16 if self.operands.group_starts is None else 1
        row = share.row_in(gmem, step) if self.tactic.row_shares > 1 else share.row
        return pl.ds(row, self.tactic.consumer_rows)

    def with_weights_of(self, tile: Tile, work: Callable[[Self, Tile], None]) -> None:
        """Runs `work` with the loop that reads this tile's weights, and the tile as it sees it."""
        if self.operands.shared is None:
            work(self, tile)
            return
        shared = dataclasses.replace(self, operands=self.operands.for_shared)
        lax.cond(
            tile.expert == self.operands.experts,
            lambda: work(shared, tile._replace(expert=jnp.int32(0))),
            lambda: work(self, tile),
        )

    def outlet(self, first_step: jax.Array, consumer: jax.Array) -> Any:
        """What a consumer's epilogue sends a tile's results through."""
        return Staging(self.staging_smem, consumer)

    def load(self, first_step: jax.Array, tile: Tile) -> None:
        """The producer starts all of a tile's steps."""
        terms = self.operands.terms
        steps = self.steps // len(terms)
        for i, term in enumerate(terms):
            dataclasses.replace(self, operands=term)._load_term(first_step + i * steps, tile)

    def _load_term(self, first_step: jax.Array, tile: Tile) -> None:
        x_gmem, (parts, height, width) = self.operands.x, self.x_smem.shape[1:]
        rows = None
        if self.ring.copies_rows:
            rows = self.source_rows(tile, *ptx.row_offsets(height))
        # The compiler would unroll a short loop, and spill the rows' addresses.
        is_short = rows is not None and 1 < self.steps <= 4

        @pl.loop(0, lax.optimization_barrier(jnp.int32(self.steps)) if is_short else self.steps)
        def _(i: jax.Array) -> None:
            step, offset = first_step + i, (self.skipped_steps + i) * self.tactic.depth
            stage = self.ring.stage(step)
            weights = list(self.weight_copies(tile, offset, stage))
            streamed, copies = (weights, []) if self.tactic.stream_weights else ([], weights)
            if rows is not None:
                # Kept addresses make packed weights' steps faster, but fp8's slower.
                keeps_addresses = self.operands.coding.is_packed
                gathered = x_gmem, rows, offset, self.x_smem.at[stage], keeps_addresses
                self.ring.fill(step, copies, gathered, streamed, self.missing_copies)
                return
            for part, (share, rows_smem) in itertools.product(range(parts), self.shares(tile)):
                source = x_gmem.at[self.rows_in(x_gmem, share), pl.ds(offset + part * width, width)]
                copies.append((source, self.x_smem.at[stage, part, rows_smem]))
            self.ring.fill(step, copies, streamed=streamed)
