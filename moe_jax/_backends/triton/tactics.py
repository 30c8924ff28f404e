"""The tactics that a matmul can run with in Triton, and the heuristic that picks one."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pallas_kernels.contract import DENSE, FP8_BLOCK, Choices, Form, Tactic

MIN_STAGES = 2
_HEIGHTS = 16, 32, 64, 128
_WIDTHS = 256, 128, 64  # Narrower tiles read memory in pieces too short for full speed.
_STAGES = 4
_SPARE_BYTES = 2048  # For barriers, indices and alignment.


@dataclasses.dataclass(frozen=True)
class TritonTactic(Tactic):
    """How the Triton kernels run a grouped matmul.

    Attributes:
      depth: Inputs that a step covers: at most 128 for fp8, and at least 64 for packed weights.
      warps: Of a block.
      stages: Steps whose operands are in shared memory, or on their way there.
      band_tiles: Row tiles that sweep over the columns together, sharing L2.
      swap: Whether to compute the transpose. That makes the weights the one operand that Hopper's
        tensor cores take from registers, where they are decoded or rounded. Not for fp8.
    """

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


class TritonChoices(Choices[TritonTactic]):
    tactic_type = TritonTactic

    @property
    def forms(self) -> list[Form]:
        shortest, tallest = 64 if self.is_training else 16, 128
        # float32 operands can leave too few registers for a tall tile's sums.
        if self.item_bytes == 4 and self.coding.is_packed:
            tallest = 32
        elif self.item_bytes == 4 and self.is_training and not self.gpu.multiplies_from_smem:
            tallest = 64
        return [Form(rows) for rows in _HEIGHTS if shortest <= rows <= tallest]

    @property
    def widths(self) -> list[int]:
        # Sums can take half of the registers only if the operands need none.
        is_lean = self.coding == DENSE and self.item_bytes == 2 and self.gpu.multiplies_from_smem
        widest = (256 if is_lean else 128) // self.matrices
        return [w for w in _WIDTHS if w <= widest and (w < 2 * self.shape[2] or w == _WIDTHS[-1])]

    def tactic(self, form: Form, width: int) -> TritonTactic:
        # Decoding and float32 each take registers, so such tiles are shared among more warps.
        load = (1 if self.coding == DENSE else 2) * (4 if self.item_bytes == 4 else 1)
        warps = 8 if form.tile_rows * width * self.matrices * load >= 128 * 128 else 4
        # The deepest step that has three stages, or failing that two.
        tactics = (
            TritonTactic(form.tile_rows, width, depth, warps, stages)
            for least in (3, MIN_STAGES)
            for depth in self._depths(form, width)
            for stages in range(_STAGES, least - 1, -1)
        )
        return next(filter(self._fits, tactics))

    def variants(self, form: Form, width: int) -> Iterator[TritonTactic]:
        yield (usual := self.tactic(form, width))
        stages = usual.stages - 1, usual.stages + 1
        changes: list[dict[str, Any]] = [{"stages": n} for n in stages if n >= MIN_STAGES]
        changes += [{"depth": d} for d in self._depths(form, width) if d == usual.depth // 2]
        if self.gpu.multiplies_from_smem and self._remakes_weights and not self.is_training:
            changes.append({"swap": not usual.swap})
        if form == self.forms[-1]:  # In the others, an expert seldom has a second tile.
            changes += [{"band_tiles": 1}, {"band_tiles": 32}]
        yield from filter(self._fits, (dataclasses.replace(usual, **c) for c in changes))

    def likely_best(self, rows: int, form: Form) -> TritonTactic:
        # Wide tiles read the rows less often. Narrow ones keep every SM busy when there is little.
        widest = (256 if form == self.forms[-1] else 128) // self.matrices
        suitable = (
            width
            for width in self.widths
            if width <= widest and self.likely_tiles(rows, form, width) >= 0.9 * self.gpu.sms
        )
        return self.tactic(form, next(suitable, self.widths[-1]))

    @property
    def _remakes_weights(self) -> bool:
        """Whether they are decoded or rounded in registers, on their way to the tensor cores."""
        return self.coding.is_packed or (self.coding == DENSE and self.item_bytes == 4)

    def _depths(self, form: Form, width: int) -> list[int]:
        """Deepest first. Small tiles need deep steps to keep enough loads in flight."""
        if self.coding.kind == "fp8":
            if self.gpu.multiplies_from_smem or form.tile_rows <= 32:
                return [FP8_BLOCK]
            return [64 if self.gpu.has_fp8 else 32]  # A whole block would not fit in registers.
        is_small = form.tile_rows <= 32 and width * self.matrices <= 128
        deepest = 32 if self.item_bytes == 4 else 128 if is_small else 64
        if self.coding.is_packed:
            return [128, 64] if deepest == 128 else [64]
        return [deepest, deepest // 2]

    def _fits(self, tactic: TritonTactic) -> bool:
        """Whether an upper bound on its shared memory is within the card's."""
        columns, depth = self.matrices * tactic.tile_columns, tactic.depth
        is_dense, is_fp8 = self.coding == DENSE, self.coding.kind == "fp8"
        row_bytes = depth * (1 if is_fp8 else self.item_bytes)
        column_bytes = depth * self.item_bytes if is_dense else self.coding.column_bytes(depth)
        stage = tactic.tile_rows * row_bytes + columns * column_bytes
        # A step needs no buffer while it is multiplied from registers.
        buffers = tactic.stages - (not self.gpu.multiplies_from_smem)
        # Weights that are decoded or rounded may go back there, float32 ones in two parts.
        parts = self.item_bytes // 2 if self._remakes_weights else 0
        remade = parts * columns * depth * self.item_bytes
        return buffers * stage + remade + _SPARE_BYTES <= self.gpu.smem_bytes
