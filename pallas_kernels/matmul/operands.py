"""What a grouped matmul reads."""

from typing import NamedTuple

from pallas_kernels.common import Ref
from pallas_kernels.tiles import TileTable


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to them inside.

    By default, `x` and the output are both sorted, padded buffers. `gather` and `group_starts`
    each change that.
    """

    x: Ref  # [rows, K]
    weights: tuple[Ref, ...]  # One or two of [E, K, N], all multiplied by the same rows.
    table: TileTable
    biases: tuple[Ref | None, ...] = (None, None)  # [E, N], in the order of `weights`.
    row_scales: Ref | None = None  # float32 per sorted row, applied before the biases.
    gather: Ref | None = None  # For each sorted row, the row of `x` that it reads.
    # int32 [E + 1]: `x` and the output have no padding, and expert e starts at this row of both.
    # Output rows from the last entry on are zero.
    group_starts: Ref | None = None

    @property
    def copies_rows(self) -> bool:
        """Whether `x` is read row by row, because its tiles are not where TMA can fetch them."""
        return self.gather is not None or self.group_starts is not None
