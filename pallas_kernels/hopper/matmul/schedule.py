"""Which output tiles a persistent block works on, and in what order."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.contract import OneToken, Operands, Ref, TileTable
from pallas_kernels.hopper.common import divide_up
from pallas_kernels.hopper.matmul.tactic import HopperTactic


class Tile(NamedTuple):
    """One piece of the output: int32 scalars."""

    expert: jax.Array
    row: jax.Array  # Its first row in the sorted buffer, which `group_starts` leaves unpadded.
    live_rows: jax.Array  # The rest are padding.
    column: jax.Array

    def row_in(self, buffer_gmem: Ref, step: int = 16) -> jax.Array:
        """`row`, or for mere padding one past the end: there TMA reads zeros and writes nothing."""
        return pl.multiple_of(jnp.where(self.live_rows > 0, self.row, buffer_gmem.shape[0]), step)

    def skip(self, rows: jax.Array | int) -> "Tile":
        """The same tile without its first `rows`."""
        return self._replace(row=self.row + rows, live_rows=self.live_rows - rows)


type Work[State] = Callable[[Tile, State], State]
type EachTile[T] = Callable[[Callable[[T, Any], Any], Any], Any]  # Folds over a block's tiles.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Deals tiles to the blocks in turn: expert by expert, band by band, column by column.

    Tiles that run at the same time thus share rows and weights through the L2 cache.
    """

    table_gmem: TileTable
    starts_gmem: Ref | None  # As `Operands.group_starts`.
    tactic: HopperTactic
    columns: int

    @property
    def _column_tiles(self) -> jax.Array:
        return jnp.int32(pl.cdiv(self.columns, self.tactic.tile_columns))

    def each_tile[State](self, work: Work[State], state: State) -> State:
        tiles = self.table_gmem.live_tiles[0] * self._column_tiles
        blocks = _even_waves(tiles) if self.tactic.is_short else None
        return each_position(tiles, lambda at, s: work(self._tile_at(at), s), state, blocks)

    def _tile_at(self, position: jax.Array) -> Tile:
        tile_rows, band_tiles = self.tactic.tile_rows, jnp.int32(self.tactic.band_tiles)
        # An expert's work is contiguous, so this entry belongs to the right expert.
        entry = lax.div(position, self._column_tiles)
        expert, first_tile, expert_rows = (field[entry] for field in self.table_gmem[1:])

        band_start = lax.div(entry - first_tile, band_tiles) * band_tiles
        band_height = jnp.minimum(band_tiles, divide_up(expert_rows, tile_rows) - band_start)
        in_band = position - (first_tile + band_start) * self._column_tiles
        row_in_expert = (band_start + lax.rem(in_band, band_height)) * tile_rows
        if self.starts_gmem is None:
            row = pl.multiple_of(first_tile * tile_rows + row_in_expert, tile_rows)
        else:
            row = self.starts_gmem[expert] + row_in_expert
        return Tile(
            expert=expert,
            row=row,
            live_rows=jnp.minimum(expert_rows - row_in_expert, tile_rows),
            column=lax.div(in_band, band_height) * self.tactic.tile_columns,
        )


@dataclasses.dataclass(frozen=True)
class OneTokenSchedule:
    """Deals out the tiles of one token's choices, and skips those with no expert."""

    token_gmem: OneToken
    tactic: HopperTactic
    columns: int

    def each_tile[State](self, work: Work[State], state: State) -> State:
        token, width = self.token_gmem, self.tactic.tile_columns
        column_tiles = jnp.int32(pl.cdiv(self.columns, width))

        def run(position: jax.Array, state: State) -> State:
            choice, across = (op(position, column_tiles) for op in (lax.div, lax.rem))
            row = pl.multiple_of(choice * token.tile_rows, token.tile_rows)
            # As a constant, it would have the epilogue's addresses worked out ahead, and spilled.
            live_rows = lax.optimization_barrier(jnp.int32(1))
            expert, exists = token.expert_of(choice)
            tile = Tile(expert, row, live_rows, across * width)
            return lax.cond(exists, lambda: work(tile, state), lambda: state)

        tiles = token.tiles * column_tiles
        return each_position(tiles, run, state, _even_waves(tiles) if token.has_shared else None)


def schedule_for(
    operands: Operands, tactic: HopperTactic, columns: int
) -> Schedule | OneTokenSchedule:
    if isinstance(operands.table, OneToken):
        return OneTokenSchedule(operands.table, tactic, columns)
    return Schedule(operands.table, operands.group_starts, tactic, columns)


def _even_waves(tiles: jax.Array) -> jax.Array:
    """The fewest blocks that take no more turns. A thin last wave could not keep memory busy."""
    some = jnp.maximum(tiles, 1)
    return divide_up(some, divide_up(some, lax.axis_size("block")))


def each_position[State](
    tiles: jax.Array | int,
    work: Callable[[jax.Array, State], State],
    state: State,
    blocks: jax.Array | None = None,
) -> State:
    """Folds `state` over the positions that this block gets, when `tiles` are dealt out in turn.

    Only the first `blocks` get any; by default, all.
    """
    block = lax.axis_index("block")
    stride = lax.axis_size("block") if blocks is None else blocks
    turns = divide_up(tiles - block, stride)
    if blocks is not None:
        turns = jnp.where(block < blocks, turns, 0)
    return lax.fori_loop(0, turns, lambda i, state: work(block + i * stride, state), state)
