"""What a grouped matmul reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.common import NOWHERE, Layout, Ref
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.weights import DENSE, Coding, Quantized
from pallas_kernels.tiles import TileTable


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to them inside.

    By default, `x` and the output are both sorted, padded buffers. `gather` and `group_starts`
    each change that.
    """

    x: Ref  # [rows, K]
    # One or two of [E, K, N], or of `Quantized` with one coding. All multiply the same rows.
    weights: tuple[Ref, ...]
    table: TileTable
    biases: tuple[Ref | None, ...] = (None, None)  # [E, N], in the order of `weights`.
    row_scales: Ref | None = None  # float32 per sorted row, applied before the biases.
    gather: Ref | None = None  # For each sorted row, the row of `x` that it reads.
    # int32 [E + 1]: `x` and the output have no padding, and expert e starts at this row of both.
    # Output rows from the last entry on are zero.
    group_starts: Ref | None = None
    x_scales: Ref | None = None  # With fp8 weights, `x` holds codes: see `rounding.Rows`.

    @property
    def coding(self) -> Coding:
        return w.coding if isinstance(w := self.weights[0], Quantized) else DENSE

    @property
    def columns(self) -> int:
        return (w.codes if isinstance(w := self.weights[0], Quantized) else w).shape[2]

    @property
    def copies_rows(self) -> bool:
        """Whether `x` is read row by row, because its tiles are not where TMA can fetch them."""
        return self.gather is not None or self.group_starts is not None

    def source_rows(self, tile: Tile, offsets: jax.Array, layout: Layout) -> jax.Array:
        """The rows of `x` that these rows of `tile` read, or `NOWHERE` for padding."""
        if self.group_starts is not None:
            rows = self.group_starts[tile.expert] + tile.row_in_expert + offsets
        elif self.gather is not None:
            rows = ptx.take(self.gather, tile.row + offsets, layout=layout)
        else:
            rows = tile.row + offsets
        return jnp.where(offsets < tile.live_rows, rows, NOWHERE)
