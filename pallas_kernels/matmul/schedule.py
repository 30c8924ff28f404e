"""Which output tiles a persistent block works on, and in what order."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.launch import MEMBER
from pallas_kernels.matmul.tactic import Tactic
from pallas_kernels.tiles import TileTable


class Tile(NamedTuple):
    """One piece of the output: int32 scalars."""

    expert: jax.Array
    row: jax.Array  # Its first row in the sorted, padded buffer.
    row_in_expert: jax.Array  # The same row, counted from the expert's first.
    live_rows: jax.Array  # The rest are padding.
    column: jax.Array

    def skip(self, rows: jax.Array) -> "Tile":
        """The same tile without its first `rows`."""
        return self._replace(
            row=self.row + rows,
            row_in_expert=self.row_in_expert + rows,
            live_rows=self.live_rows - rows,
        )


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Deals tiles to the blocks in turn: expert by expert, band by band, column by column.

    Tiles that run at the same time thus share rows and weights through the L2 cache.
    """

    table_gmem: TileTable
    tactic: Tactic
    columns: int

    @property
    def _column_tiles(self) -> jax.Array:
        return jnp.int32(pl.cdiv(self.columns, self.tactic.tile_columns))

    @property
    def _total(self) -> jax.Array:
        return self.table_gmem.live_tiles[0] * self._column_tiles

    def tile_count(self) -> jax.Array:
        """How many tiles this block works on."""
        turns = divide_up(self._total, self.tactic.multicast)
        return divide_up(turns - lax.axis_index("block"), lax.axis_size("block"))

    def shares_weights(self, i: jax.Array) -> jax.Array:
        """Whether the i-th tiles of all the cluster's blocks multiply by the same weights."""
        first, *others = (self.tile(i, member) for member in range(self.tactic.multicast))
        are_alike = ((t.expert == first.expert) & (t.column == first.column) for t in others)
        return functools.reduce(jnp.logical_and, are_alike)

    def tile(self, i: jax.Array, member: int | None = None) -> Tile:
        """The i-th tile of this block, or of another `member` of its cluster."""
        tile_rows, band_tiles = self.tactic.tile_rows, jnp.int32(self.tactic.band_tiles)
        position = lax.axis_index("block") + i * lax.axis_size("block")
        if (cluster := self.tactic.multicast) > 1:
            position = position * cluster + (lax.axis_index(MEMBER) if member is None else member)
            # A cluster moves in step, so a block with no tile left repeats its neighbour's.
            position = jnp.minimum(position, self._total - 1)
        # An expert's work is contiguous, so this entry belongs to the right expert.
        entry = lax.div(position, self._column_tiles)
        expert, first_tile, expert_rows = (field[entry] for field in self.table_gmem[1:])

        band_start = lax.div(entry - first_tile, band_tiles) * band_tiles
        band_height = jnp.minimum(band_tiles, divide_up(expert_rows, tile_rows) - band_start)
        in_band = position - (first_tile + band_start) * self._column_tiles
        row_in_expert = (band_start + lax.rem(in_band, band_height)) * tile_rows
        return Tile(
            expert=expert,
            row=pl.multiple_of(first_tile * tile_rows + row_in_expert, tile_rows),
            row_in_expert=row_in_expert,
            live_rows=jnp.minimum(expert_rows - row_in_expert, tile_rows),
            column=lax.div(in_band, band_height) * self.tactic.tile_columns,
        )


def divide_up(dividend: jax.Array, divisor: int) -> jax.Array:
    return lax.div(dividend + (divisor - 1), jnp.int32(divisor))
