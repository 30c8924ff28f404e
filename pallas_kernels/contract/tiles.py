"""The tile table: which expert's rows each tile of a sorted buffer holds.

Rows are sorted by expert, and each expert's rows are padded to whole tiles, so that a tile never
mixes experts. Experts with no rows get no tiles. Padding rows hold anything, even NaN, unless a
kernel says otherwise.
"""

import dataclasses
import math
import statistics
from typing import NamedTuple

import jax
import jax.numpy as jnp


class TileTable(NamedTuple):
    """int32 arrays with an entry per tile. Entries from `live_tiles` on are undefined."""

    live_tiles: jax.Array  # [1]
    expert: jax.Array
    first_tile: jax.Array  # Of that expert.
    expert_rows: jax.Array  # The expert's rows in all its tiles, without padding.

    @property
    def tiles(self) -> int:
        return self.expert.shape[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OneToken:
    """Stands for each field of `Sorted`, when choice j is the first row of tile j.

    One token's experts seldom repeat, so a sort would only cost a launch. The forward matmuls and
    the combine take this.
    """

    expert: jax.Array  # int32 [k], as the token chose them.
    experts: int = dataclasses.field(metadata={"static": True})
    tile_rows: int = dataclasses.field(metadata={"static": True})
    # Whether it has one more choice, of the shared expert, whose number is `experts`.
    has_shared: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def tiles(self) -> int:
        return self.expert.shape[0] + self.has_shared

    @property
    def shape(self) -> tuple[int, int]:
        """Of `row_of_pair`."""
        return 1, self.tiles

    def expert_of(self, choice: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """A choice's expert, and whether there is one."""
        top_k = self.expert.shape[0]
        expert = self.expert[jnp.minimum(choice, top_k - 1) if self.has_shared else choice]
        exists = (expert >= 0) & (expert < self.experts)
        if not self.has_shared:
            return expert, exists
        return jnp.where(choice == top_k, self.experts, expert), exists | (choice == top_k)

    def __getitem__(self, pair: tuple[jax.Array, jax.Array | int]) -> jax.Array:
        """An entry of `row_of_pair`."""
        _, choice = pair
        return jnp.where(self.expert_of(choice)[1], choice * self.tile_rows, -1)


class Sorted(NamedTuple):
    """Where a routing's (token, choice) pairs lie in the sorted buffer."""

    table: TileTable
    token_of_row: jax.Array  # int32 [tiles * tile_rows], undefined for padding rows.
    row_of_pair: jax.Array  # int32 [T, k], negative for "no expert".


def max_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """The most tiles that any split of up to `rows` among `experts` needs."""
    return min(rows, (rows + experts * (tile_rows - 1)) // tile_rows)


def _even_load(rows: int, experts: int) -> tuple[float, float]:
    """The mean and the standard deviation of an expert's rows, if all are equally likely."""
    return rows / experts, math.sqrt(rows / experts * (1 - 1 / experts))


def busy_expert_rows(rows: int, experts: int) -> int:
    """Rows that few experts exceed under even routing: 2.5 standard deviations above the mean."""
    mean, spread = _even_load(rows, experts)
    return math.ceil(mean + 2.5 * spread)


def tiles_per_expert(rows: int, experts: int, tile_rows: int) -> float:
    """For experts with many rows: halfway between even routing and a very uneven one."""
    (mean, spread), normal = _even_load(rows, experts), statistics.NormalDist()
    loads = (mean + spread * normal.inv_cdf(percent / 100) for percent in range(2, 100, 4))
    even = statistics.fmean(math.ceil(load / tile_rows) for load in loads)
    return (even + mean / tile_rows + 0.5) / 2  # Uneven loads leave half of a last tile empty.


def likely_row_tiles(rows: int, experts: int, tile_rows: int) -> float:
    """About how many tiles are live under even routing."""
    active_experts = experts * (1 - (1 - 1 / experts) ** rows)
    return max(active_experts, rows / tile_rows)


def owners(ends: jax.Array, size: int) -> jax.Array:
    """For each of `size` places, which of the runs with these `ends` holds it, or else the last."""
    ended = jnp.zeros(size + 1, jnp.int32).at[jnp.minimum(ends[:-1], size)].add(1)
    return ended[:size].cumsum(dtype=jnp.int32)


def table_from_sizes(sizes: jax.Array, rows: int, tile_rows: int) -> TileTable:
    """Builds the table in plain JAX, for experts whose `sizes` add up to at most `rows`."""
    tile_counts = -(-sizes // tile_rows)
    tile_ends = jnp.cumsum(tile_counts, dtype=jnp.int32)
    expert = owners(tile_ends, max_tiles(rows, len(sizes), tile_rows))
    first_tile = (tile_ends - tile_counts)[expert]
    return TileTable(tile_ends[-1:], expert, first_tile, sizes[expert])


def members_of_tiles(table: TileTable, starts: jax.Array, tile_rows: int) -> jax.Array:
    """Each tile's rows in an unpadded buffer where expert e starts at `starts[e]`, or -1."""
    offsets = _offsets(table, tile_rows)
    return jnp.where(offsets < table.expert_rows[:, None], starts[table.expert, None] + offsets, -1)


def live_rows(table: TileTable, tile_rows: int) -> jax.Array:
    """For each row of a live tile, whether it is no padding."""
    return (_offsets(table, tile_rows) < table.expert_rows[:, None]).ravel()


def _offsets(table: TileTable, tile_rows: int) -> jax.Array:
    """Each tile's rows, counted from its expert's first."""
    tile_in_expert = jnp.arange(len(table.expert), dtype=jnp.int32) - table.first_tile
    return tile_in_expert[:, None] * tile_rows + jnp.arange(tile_rows, dtype=jnp.int32)


def expert_spans(table: TileTable, experts: int, tile_rows: int) -> tuple[jax.Array, jax.Array]:
    """Each expert's first row in the sorted buffer, and how many live rows it has."""
    owns = tiles_of_experts(table, experts)
    first_tile, sizes = (jnp.where(owns, field, 0).max(1) for field in table[2:])
    return first_tile * tile_rows, sizes


def tiles_of_experts(table: TileTable, experts: int) -> jax.Array:
    """bool [E, tiles]: whether a tile is live and that expert's."""
    is_live = jnp.arange(len(table.expert)) < table.live_tiles
    return is_live & (table.expert == jnp.arange(experts)[:, None])
