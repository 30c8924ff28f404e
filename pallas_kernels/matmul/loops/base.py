"""What every main loop has: its buffers, and the producer that fills them."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.common import SWIZZLE_BYTES, Ref, row_tiling
from pallas_kernels.launch import MEMBER
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.ring import Copy, Ring
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.tactic import Tactic


@dataclasses.dataclass(frozen=True)
class MainLoop(abc.ABC):
    operands: Operands
    tactic: Tactic
    ring: Ring
    x_smem: Ref  # [stages, parts, tile_rows, 128 bytes]; the parts lie side by side in `x`.
    weights_smem: Any  # References, in the shape of what `weights_scratch` returned.

    @staticmethod
    def prepare(operands: Operands) -> Operands:
        """Reshapes arrays before the launch. No data moves."""
        return operands

    @staticmethod
    @abc.abstractmethod
    def weights_scratch(operands: Operands, tactic: Tactic) -> Any:
        """A pytree of buffers for all stages. A step makes one copy per buffer and matrix."""

    @abc.abstractmethod
    def weight_copies(self, tile: Tile, depth: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        """For the step that starts at input `depth`."""

    @abc.abstractmethod
    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        """This consumer's share of a tile, matrix by matrix, in float32 chunks of 64 columns.

        The chunks are transposed if the tactic swaps.
        """

    @classmethod
    def scratch(cls, operands: Operands, tactic: Tactic) -> dict[str, Any]:
        dtype, weights = operands.x.dtype, cls.weights_scratch(operands, tactic)
        width = SWIZZLE_BYTES // dtype.itemsize
        parts = tactic.depth // width
        # Mosaic hides from TMA an axis that is just one part long, so a second would not be zero.
        assert parts == 1 or operands.x.shape[1] > width
        x_shape = tactic.stages, parts, tactic.tile_rows, width
        copies = len(operands.weights) * len(jax.tree.leaves(weights))
        copies += 1 if operands.copies_rows else parts
        return {
            "x_smem": plgpu.SMEM(x_shape, dtype, transforms=row_tiling(dtype)),
            "weights_smem": weights,
            "barriers": Ring.barriers(tactic, copies),
        }

    @property
    def steps(self) -> int:
        """This block's steps per tile. Where the last one passes the end of `x`, it reads zeros."""
        per_term = pl.cdiv(self.operands.x.shape[1], self.tactic.depth)
        assert per_term % self.tactic.split_k == 0
        return len(self.operands.terms) * per_term // self.tactic.split_k

    @property
    def skipped_steps(self) -> jax.Array | int:
        """Those that the cluster's earlier blocks take."""
        return lax.axis_index(MEMBER) * self.steps if self.tactic.split_k > 1 else 0

    def load(self, first_step: jax.Array, tile: Tile, is_multicast: bool) -> None:
        """The producer starts all of a tile's steps."""
        terms = self.operands.terms
        steps = self.steps // len(terms)
        for i, term in enumerate(terms):
            loop = dataclasses.replace(self, operands=term)
            loop._load_term(first_step + i * steps, tile, is_multicast)

    def _load_term(self, first_step: jax.Array, tile: Tile, is_multicast: bool) -> None:
        x_gmem, (parts, height, width) = self.operands.x, self.x_smem.shape[1:]
        rows = None
        if self.operands.copies_rows:
            rows = self.operands.source_rows(tile, *ptx.row_offsets(height))

        @pl.loop(0, self.steps)
        def _(i: jax.Array) -> None:
            step, depth = first_step + i, (self.skipped_steps + i) * self.tactic.depth
            stage = self.ring.stage(step)
            weights, x_smem = self.weight_copies(tile, depth, stage), self.x_smem.at[stage]
            if rows is not None:
                self.ring.fill(step, weights, is_multicast, rows=(x_gmem, rows, depth, x_smem))
                return
            spans = (pl.ds(depth + part * width, width) for part in range(parts))
            sources = (x_gmem.at[pl.ds(tile.row, height), span] for span in spans)
            tiles = [(source, x_smem.at[part]) for part, source in enumerate(sources)]
            self.ring.fill(step, weights, is_multicast, tiles)
