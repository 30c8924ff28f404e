"""What a grouped matmul reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.common import NOWHERE, Layout, Ref
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.weights import DENSE, Coding, Quantized, Transposed
from pallas_kernels.tiles import OneToken, TileTable


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to them inside.

    By default, `x` and the output are both sorted, padded buffers. `gather` and `group_starts`
    each change that.
    """

    x: Ref  # [rows, K]
    # One or two of [E, K, N] or of `Quantized` with one coding, or one `Transposed`. All multiply
    # the same rows.
    weights: tuple[Ref, ...]
    table: TileTable | OneToken
    biases: tuple[Ref | None, ...] = (None, None)  # [E, N], in the order of `weights`.
    row_scales: Ref | None = None  # float32 per sorted row, applied before the biases.
    gather: Ref | None = None  # For each sorted row, the row of `x` that it reads.
    # int32 [E + 1]: `x` and the output have no padding, and expert e starts at this row of both.
    # Output rows from the last entry on are zero.
    group_starts: Ref | None = None
    x_scales: Ref | None = None  # With fp8 weights, `x` holds codes: see `rounding.Rows`.
    plus: tuple[tuple[Ref, Ref], ...] = ()  # More pairs of x and weights, whose products are added.
    saved: tuple[Ref, ...] = ()  # The activation's arguments, for its gradient.

    @property
    def terms(self) -> list["Operands"]:
        """The products that are added up."""
        first = self._replace(plus=())
        return [first, *(first._replace(x=x, weights=(weights,)) for x, weights in self.plus)]

    @property
    def coding(self) -> Coding:
        return w.coding if isinstance(w := self.weights[0], Quantized) else DENSE

    @property
    def columns(self) -> int:
        if isinstance(w := self.weights[0], Transposed):
            return w.matrices.shape[1]
        if isinstance(w, Quantized):
            return (w.scales if w.coding.is_packed else w.codes).shape[2]
        return w.shape[2]

    def output_shape(self, tile_rows: int) -> tuple[int, int]:
        padded_rows = self.table.expert.shape[0] * tile_rows
        return padded_rows if self.group_starts is None else len(self.x), self.columns

    @property
    def copies_rows(self) -> bool:
        """Whether `x` is read row by row, because its tiles are not where TMA can fetch them."""
        return self.gather is not None or self.group_starts is not None

    def source_rows(self, tile: Tile, offsets: jax.Array, layout: Layout) -> jax.Array:
        """The rows of `x` that these rows of `tile` read, or `NOWHERE` for padding."""
        if self.group_starts is not None:
            rows = self.group_starts[tile.expert] + tile.row_in_expert + offsets
        elif isinstance(self.gather, OneToken):
            rows = offsets  # Only the first is live.
        elif self.gather is not None:
            rows = ptx.take(self.gather, tile.row + offsets, layout=layout)
        else:
            rows = tile.row + offsets
        return jnp.where(offsets < tile.live_rows, rows, NOWHERE)
