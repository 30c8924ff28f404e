"""How a grouped matmul is cut up."""

import dataclasses
from typing import NamedTuple

MIN_STAGES = 2


class Form(NamedTuple):
    """The field of a `Tactic` that a layer's matmuls have in common, since they share one sort."""

    tile_rows: int


@dataclasses.dataclass(frozen=True)
class Tactic:
    """One way to run a grouped matmul. All tactics compute the same function.

    Attributes:
      tile_rows: Rows of one expert that a block covers.
      tile_columns: Output columns that a block covers.
      depth: Inputs that a step covers: at most 128 for fp8, and at least 64 for packed weights.
      warps: Of a block.
      stages: Steps whose operands are in shared memory, or on their way there.
      band_tiles: Row tiles that sweep over the columns together, sharing L2.
      swap: Whether to compute the transpose. That makes the weights the one operand that Hopper's
        tensor cores take from registers, where they are decoded or rounded. Not for fp8.
    """

    tile_rows: int
    tile_columns: int
    depth: int
    warps: int
    stages: int
    band_tiles: int = 8
    swap: bool = False

    def __post_init__(self) -> None:
        sides = self.tile_rows, self.tile_columns, self.depth
        is_tile = all(side >= 16 and side.bit_count() == 1 for side in sides)
        if (
            not is_tile
            or self.warps not in (4, 8)
            or self.stages < MIN_STAGES
            or self.band_tiles < 1
        ):
            raise ValueError(
                f"{self} cannot run: it needs sides that are powers of two from 16 up, 4 or 8 "
                f"warps, at least {MIN_STAGES} stages and at least one tile to a band."
            )

    @property
    def form(self) -> Form:
        return Form(self.tile_rows)

    @property
    def label(self) -> str:
        """Rows × columns × depth, "T" if swapped, then the warps, the stages and the band."""
        tile = f"{self.tile_rows}x{self.tile_columns}x{self.depth}{'T' * self.swap}"
        return f"{tile}/w{self.warps}/s{self.stages}/b{self.band_tiles}"
