"""The tactics that a matmul can run with on a card. They do not depend on its rows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from moe_triton.card import Card
from moe_triton.tactic import MIN_STAGES, Form, Tactic
from pallas_kernels import DENSE, FP8_BLOCK, Coding

_HEIGHTS = 16, 32, 64, 128
_WIDTHS = 256, 128, 64  # Narrower tiles read memory in pieces too short for full speed.
_STAGES = 4
_SPARE_BYTES = 2048  # For barriers, indices and alignment.


@dataclasses.dataclass(frozen=True)
class Choices:
    """For `matrices` weight arrays of `shape` [E, K, N], which all multiply the same rows."""

    shape: tuple[int, ...]
    matrices: int
    gpu: Card
    coding: Coding = DENSE
    is_training: bool = False
    item_bytes: int = 2  # Of the tokens' dtype.

    @property
    def forms(self) -> list[Form]:
        """From the one for the fewest rows per expert to the one for the most."""
        shortest, tallest = 64 if self.is_training else 16, 128
        # float32 operands can leave too few registers for a tall tile's sums.
        if self.item_bytes == 4 and self.coding.is_packed:
            tallest = 32
        elif self.item_bytes == 4 and self.is_training and not self.gpu.multiplies_from_smem:
            tallest = 64
        return [Form(rows) for rows in _HEIGHTS if shortest <= rows <= tallest]

    @property
    def widths(self) -> list[int]:
        """The values of `tile_columns`, widest first."""
        # Sums can take half of the registers only if the operands need none.
        is_lean = self.coding == DENSE and self.item_bytes == 2 and self.gpu.multiplies_from_smem
        widest = (256 if is_lean else 128) // self.matrices
        return [w for w in _WIDTHS if w <= widest and (w < 2 * self.shape[2] or w == _WIDTHS[-1])]

    def tactic(self, form: Form, width: int) -> Tactic:
        """With the other fields as they are usually best."""
        # Decoding and float32 each take registers, so such tiles are shared among more warps.
        load = (1 if self.coding == DENSE else 2) * (4 if self.item_bytes == 4 else 1)
        warps = 8 if form.tile_rows * width * self.matrices * load >= 128 * 128 else 4
        # The deepest step that has three stages, or failing that two.
        tactics = (
            Tactic(form.tile_rows, width, depth, warps, stages)
            for least in (3, MIN_STAGES)
            for depth in self._depths(form, width)
            for stages in range(_STAGES, least - 1, -1)
        )
        return next(filter(self._fits, tactics))

    def variants(self, form: Form, width: int) -> Iterator[Tactic]:
        """`tactic(form, width)`, and then that with one of its other fields changed."""
        yield (usual := self.tactic(form, width))
        stages = usual.stages - 1, usual.stages + 1
        changes: list[dict[str, Any]] = [{"stages": n} for n in stages if n >= MIN_STAGES]
        changes += [{"depth": d} for d in self._depths(form, width) if d == usual.depth // 2]
        if self.gpu.multiplies_from_smem and self._remakes_weights and not self.is_training:
            changes.append({"swap": not usual.swap})
        if form == self.forms[-1]:  # In the others, an expert seldom has a second tile.
            changes += [{"band_tiles": 1}, {"band_tiles": 32}]
        yield from filter(self._fits, (dataclasses.replace(usual, **c) for c in changes))

    @property
    def tactics(self) -> list[Tactic]:
        return [t for form in self.forms for w in self.widths for t in self.variants(form, w)]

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

    def _fits(self, tactic: Tactic) -> bool:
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
