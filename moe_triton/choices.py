"""The tactics that a matmul can run with on a card, and the one that it gets without tuning."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from moe_triton.card import Card
from moe_triton.tactic import MIN_STAGES, Form, Tactic
from pallas_kernels import DENSE, FP8_BLOCK, Coding, busy_expert_rows

_HEIGHTS = 16, 32, 64, 128
_WIDTHS = 256, 128, 64  # Narrower rows of 16-bit weights waste a fifth of the bandwidth.
_STAGES = 4
_SPARE_BYTES = 2048  # For barriers, indices and alignment.


@dataclasses.dataclass(frozen=True)
class Choices:
    """For `matrices` weight arrays of `shape` [E, K, N], which all multiply the same rows.

    Attributes:
      item_bytes: Of the tokens' dtype.
    """

    shape: tuple[int, ...]
    matrices: int
    gpu: Card
    coding: Coding = DENSE
    is_training: bool = False
    item_bytes: int = 2

    @property
    def forms(self) -> list[Form]:
        """From the one for the fewest rows per expert to the one for the most."""
        if self.is_training:
            return [Form(rows) for rows in _HEIGHTS[2:]]
        # A step of packed weights in float32 leaves too few registers for a tall tile.
        is_cramped = self.coding.is_packed and self.item_bytes == 4
        return [Form(rows) for rows in (_HEIGHTS[:2] if is_cramped else _HEIGHTS)]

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
        changes: list[dict[str, Any]] = [
            {"stages": n} for n in (usual.stages - 1, usual.stages + 1) if n >= MIN_STAGES
        ]
        changes += [{"depth": d} for d in self._depths(form, width) if d == usual.depth // 2]
        if self.gpu.multiplies_from_smem and self._remakes_weights:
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
            is_cramped = not self.gpu.has_fp8 and form.tile_rows > 32
            return [32 if is_cramped else FP8_BLOCK]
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
        # Elsewhere, the step that is being multiplied is in registers.
        buffers = tactic.stages - (not self.gpu.multiplies_from_smem)
        # Weights that are decoded or rounded may go back there, float32 ones in two parts.
        copies = self._remakes_weights * self.item_bytes // 2
        return (
            buffers * stage + copies * columns * depth * self.item_bytes + _SPARE_BYTES
            <= self.gpu.smem_bytes
        )


def choose_tactic(choices: Choices, rows: int, form: Form | None = None) -> Tactic:
    """For `rows` rows in all. The form depends only on `rows` and E."""
    experts, _, columns = choices.shape
    # While one tile can hold a busy expert's rows, its weights are read once.
    busy_rows = busy_expert_rows(rows, experts)
    form = form or next((f for f in choices.forms if busy_rows <= f.tile_rows), choices.forms[-1])

    # Wide tiles read the rows less often. Narrow ones keep every SM busy when the work is small.
    active_experts = experts * (1 - (1 - 1 / experts) ** rows)
    row_tiles = max(active_experts, rows / form.tile_rows)
    widest = (256 if form == choices.forms[-1] else 128) // choices.matrices
    suitable = (
        width
        for width in choices.widths
        if width <= widest and row_tiles * math.ceil(columns / width) >= 0.9 * choices.gpu.sms
    )
    return choices.tactic(form, next(suitable, choices.widths[-1]))
