"""The tactics that a matmul can run with in Triton, and the heuristic that picks one."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pallas_kernels.contract import DENSE, FP8_BLOCK, Choices, Coding, Form, Tactic

MIN_STAGES = 2
_HEIGHTS = 16, 32, 64, 128
_WIDTHS = 256, 128, 64  # Narrower tiles read memory in pieces too short for full speed.
_THIN_WIDTHS = 32, 16  # For an adapter's matrices, which have no more columns.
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
        tensor cores take from registers, where they are decoded or rounded.
      rounds_first: For float32, whether a pass ahead of the kernel rounds the other operand, which
        then goes straight to shared memory.
    """

    depth: int
    warps: int
    stages: int
    band_tiles: int = 8
    swap: bool = False
    rounds_first: bool = False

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
    def for_three_products(self) -> "TritonTactic":
        """In place of one that rounds first: split operands need twice the room."""
        if not self.rounds_first:
            return self
        width, stages = max(self.tile_columns // 2, _WIDTHS[-1]), min(self.stages, _STAGES)
        return dataclasses.replace(self, tile_columns=width, stages=stages, rounds_first=False)

    @property
    def label(self) -> str:
        """The tile and depth, "T" if swapped, "R" if rounding first, the warps, stages and band."""
        flags = "T" * self.swap + "R" * self.rounds_first
        tile = f"{self.tile_rows}x{self.tile_columns}x{self.depth}{flags}"
        return f"{tile}/w{self.warps}/s{self.stages}/b{self.band_tiles}"


class TritonChoices(Choices[TritonTactic]):
    tactic_type = TritonTactic

    @property
    def forms(self) -> list[Form]:
        if self.is_training and self.coding.kind == "fp8":
            return [Form(FP8_BLOCK)]  # A weight gradient has a scale for each tile.
        shortest, tallest = 64 if self.is_training else 16, 128
        # float32 operands can leave too few registers for a tall tile's sums.
        if self.item_bytes == 4 and self.coding.is_packed:
            shortest, tallest = 32 if self.is_training else 16, 32
        elif self.item_bytes == 4 and self.is_training and not self.gpu.multiplies_from_smem:
            tallest = 64
        return [Form(rows) for rows in _HEIGHTS if shortest <= rows <= tallest]

    @property
    def widths(self) -> list[int]:
        # Sums can take half of the registers only if the operands need few.
        is_lean = self._operands == DENSE and self.item_bytes == 2 and self.gpu.multiplies_from_smem
        widest = (256 if is_lean or self._can_round_first else 128) // self.matrices
        columns = self.shape[2]
        usual = [w for w in _WIDTHS if w <= widest and (w < 2 * columns or w == _WIDTHS[-1])]
        may_be_thin = self.is_weight_gradient or (self.is_transposed and not self.batch_invariant)
        may_be_thin &= self.coding == DENSE
        return usual + [w for w in _THIN_WIDTHS if may_be_thin and w >= columns]

    def tactic(self, form: Form, width: int) -> TritonTactic:
        columns = width * self.matrices
        is_tall = form.tile_rows == _HEIGHTS[-1] or self.is_weight_gradient
        if self._can_round_first and (columns > 128 or (columns == 128 and is_tall)):
            warps = 8 if form.tile_rows * columns >= 128 * 128 else 4
            swap = not self.is_weight_gradient
            return TritonTactic(
                form.tile_rows, width, 32, warps, _STAGES, swap=swap, rounds_first=True
            )
        return self._in_one_pass(form, width)

    def variants(self, form: Form, width: int) -> Iterator[TritonTactic]:
        usual = self.tactic(form, width)
        yield from self._near(usual)
        if usual.rounds_first and width * self.matrices <= 128:
            yield from self._near(self._in_one_pass(form, width))

    def likely_best(self, rows: int, form: Form) -> TritonTactic:
        # Wide tiles read the rows less often. Narrow ones keep every SM busy when there is little.
        widest = (256 if form == self.forms[-1] else 128) // self.matrices
        suitable = (
            width
            for width in self.widths
            if width <= widest
            and width < 2 * self.shape[2]
            and self.likely_tiles(rows, form, width) >= 0.9 * self.gpu.sms
        )
        return self.tactic(form, next(suitable, self.widths[-1]))

    def _in_one_pass(self, form: Form, width: int) -> TritonTactic:
        # Decoding and float32 each take registers, so such tiles are shared among more warps.
        load = (1 if self._operands == DENSE else 2) * (4 if self.item_bytes == 4 else 1)
        warps = 8 if form.tile_rows * width * self.matrices * load >= 128 * 128 else 4
        # The deepest step that has three stages, or failing that two.
        tactics = (
            TritonTactic(form.tile_rows, width, depth, warps, stages, swap=self._must_swap(form))
            for least in (3, MIN_STAGES)
            for depth in self._depths(form, width)
            for stages in range(_STAGES, least - 1, -1)
        )
        return next(filter(self._fits, tactics))

    def _near(self, usual: TritonTactic) -> Iterator[TritonTactic]:
        yield usual
        form, stages = usual.form, (usual.stages - 1, usual.stages + 1)
        changes: list[dict[str, Any]] = [{"stages": n} for n in stages if n >= MIN_STAGES]
        depths = self._depths(form, usual.tile_columns)
        changes += [{"depth": d} for d in depths if d == usual.depth // 2]
        may_swap = not (self.is_training or self.batch_invariant or usual.rounds_first)
        if may_swap and self.gpu.multiplies_from_smem and self._remakes_weights:
            changes.append({"swap": not usual.swap})
        if form == self.forms[-1]:  # In the others, an expert seldom has a second tile.
            changes += [{"band_tiles": 1}, {"band_tiles": 32}]
        yield from filter(self._fits, (dataclasses.replace(usual, **c) for c in changes))

    @property
    def _operands(self) -> Coding:
        """What the kernel reads beside the rows."""
        return DENSE if self.is_weight_gradient and self.coding.is_packed else self.coding

    @property
    def _multiplies_fp8(self) -> bool:
        return self._operands.multiplies_fp8 and not self.is_transposed

    @property
    def _remakes_weights(self) -> bool:
        """Whether they are decoded or rounded in registers, on their way to the tensor cores."""
        if self._operands == DENSE:
            return self.item_bytes == 4
        return self._operands.is_packed or not self._multiplies_fp8

    @property
    def _can_round_first(self) -> bool:
        return self._operands == DENSE and self.item_bytes == 4 and self.gpu.capability // 10 == 9

    def _must_swap(self, form: Form) -> bool:
        """Whether a row would otherwise get other bits than it does in a tall tile.

        With fewer than 64 rows on the left, Triton turns to an older instruction. The three
        products of exact float32 are added in an order that depends on which operand is there.
        """
        if not (self.batch_invariant and self.gpu.multiplies_from_smem) or self.is_weight_gradient:
            return False
        return form.tile_rows < 64 or (self.item_bytes == 4 and not self._multiplies_fp8)

    def _depths(self, form: Form, width: int) -> list[int]:
        """Deepest first. Small tiles need deep steps to keep enough loads in flight.

        fp8 and exact float32 start a fresh sum at each step, and the older instruction takes
        decoded weights in an order of Triton's choosing. So there the depth can change the bits.
        """
        is_free = not self.batch_invariant
        if self._multiplies_fp8:
            is_short = form.tile_rows <= 32 and is_free and not self.coding.is_packed
            if self.gpu.multiplies_from_smem or is_short:
                return [FP8_BLOCK]
            # A whole block would not fit in registers.
            is_deep = self.gpu.has_fp8 or self.is_weight_gradient or self.coding.is_packed
            return [64 if is_deep else 32]
        is_small = form.tile_rows <= 32 and width * self.matrices <= 128
        deepest = 32 if self.item_bytes == 4 else 128 if is_small else 64
        if self._operands.is_packed and not self.is_transposed:
            is_deep = deepest == 128 and (is_free or self.gpu.multiplies_from_smem)
            return [128, 64] if is_deep else [64]
        return [deepest, deepest // 2] if is_free or self.item_bytes == 2 else [deepest]

    def _fits(self, tactic: TritonTactic) -> bool:
        """Whether an upper bound on its shared memory is within the card's."""
        columns, depth, coding = self.matrices * tactic.tile_columns, tactic.depth, self._operands
        row_bytes = depth * (1 if self._multiplies_fp8 else self.item_bytes)
        column_bytes = depth * self.item_bytes if coding == DENSE else coding.column_bytes(depth)
        stage = tactic.tile_rows * row_bytes + columns * column_bytes
        # A step needs no buffer while it is multiplied from registers.
        buffers = tactic.stages - (not self.gpu.multiplies_from_smem)
        # Weights that are decoded or rounded may go back there, float32 ones in two parts.
        parts = self.item_bytes // 2 if self._remakes_weights and not tactic.rounds_first else 0
        remade = parts * columns * depth * self.item_bytes
        return buffers * stage + remade + _SPARE_BYTES <= self.gpu.smem_bytes
