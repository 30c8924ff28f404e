"""What every main loop provides."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels.common import Ref
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.pipeline import Pipeline
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.tactic import Tactic


@dataclasses.dataclass(frozen=True)
class MainLoop(abc.ABC):
    operands: Operands
    tactic: Tactic
    weights_smem: Any  # References, in the shape of what `scratch` returned.

    @staticmethod
    def prepare(operands: Operands) -> Operands:
        """Reshapes arrays before the launch. No data moves."""
        return operands

    @staticmethod
    @abc.abstractmethod
    def scratch(operands: Operands, tactic: Tactic) -> Any:
        """A pytree of buffers for all stages. A step makes one copy per buffer and matrix."""

    @abc.abstractmethod
    def copies(self, tile: Tile, depth: jax.Array, stage: jax.Array) -> Iterator[tuple[Ref, Ref]]:
        """The source and target of each copy of the step that starts at input `depth`."""

    @abc.abstractmethod
    def multiply(
        self, pipeline: Pipeline, first_step: jax.Array, tile: Tile, consumer: jax.Array
    ) -> list[jax.Array]:
        """This consumer's share of a tile, matrix by matrix, in float32 chunks of 64 columns.

        The chunks are transposed if the tactic swaps.
        """
