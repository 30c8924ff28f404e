"""A stable counting sort of (token, choice) pairs by expert.

Each block places its own share of the pairs, for which it needs the other shares' counts. While
pairs are few it counts them all for itself, which costs less than a second launch.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.launch import kernel, launch
from pallas_kernels.contract import Gpu, Sorted, TileTable, max_tiles, round_up, shaped

_MAX_CHUNK = 128  # Pairs that are ranked at once, each against all the others.
_MAX_BATCH = 1024  # Pairs that are counted at once.
_ONE_LAUNCH_PAIRS = 4096
_COUNTS_IN_FLIGHT = 8192


@functools.partial(jax.jit, static_argnames=("experts", "tile_rows", "gpu", "most"))
def sort_by_expert(
    ids: jax.Array, *, experts: int, tile_rows: int, gpu: Gpu, most: int | None = None
) -> Sorted:
    """Sorts int32 `ids` [T, k] into tiles. An id outside [0, experts) gets no row.

    The caller may vouch that at `most` so many get one.
    """
    pairs, tiles = ids.size, max_tiles(most or ids.size, experts, tile_rows)
    every = max(32, triton.next_power_of_2(pairs))
    chunk, bins = min(_MAX_CHUNK, every), max(32, triton.next_power_of_2(experts))
    share = round_up(triton.cdiv(pairs, gpu.sms), chunk)
    blocks = triton.cdiv(pairs, share)
    run = functools.partial(
        launch, blocks=blocks, gpu=gpu, pairs=pairs, experts=experts, bins=bins, share=share
    )

    def ints(*shape: int) -> jax.Array:
        return shaped(shape, jnp.int32)

    counts = None
    if pairs > _ONE_LAUNCH_PAIRS:
        batch = min(_MAX_BATCH, triton.next_power_of_2(share))
        (counts,) = run(_count, {"ids": ids}, (ints(blocks, bins),), name="moe_count", batch=batch)
    *table, token_of_row, row_of_pair = run(
        _place,
        {"ids": ids, "counts": counts},
        (ints(1), ints(tiles), ints(tiles), ints(tiles), ints(tiles * tile_rows), ints(*ids.shape)),
        name="moe_sort",
        warps=8 if chunk == _MAX_CHUNK else 4,
        batch=min(_MAX_BATCH, every) if counts is None else _COUNTS_IN_FLIGHT // bins,
        chunk=chunk,
        top_k=ids.shape[1],
        tile_rows=tile_rows,
    )
    return Sorted(TileTable(*table), token_of_row, row_of_pair)


@kernel
def _count(
    ids: tl.tensor,
    counts: tl.tensor,
    label: tl.constexpr,
    pairs: tl.constexpr,
    experts: tl.constexpr,
    bins: tl.constexpr,
    share: tl.constexpr,
    batch: tl.constexpr,
) -> None:
    first = tl.program_id(0) * share
    own = _histogram(ids, first, tl.minimum(first + share, pairs), experts, bins, batch)
    tl.store(counts + tl.program_id(0) * bins + tl.arange(0, bins), own)


@kernel
def _place(
    ids: tl.tensor,
    counts: "tl.tensor | None",
    live_tiles: tl.tensor,
    experts_of_tiles: tl.tensor,
    first_tiles: tl.tensor,
    expert_rows: tl.tensor,
    token_of_row: tl.tensor,
    row_of_pair: tl.tensor,
    label: tl.constexpr,
    pairs: tl.constexpr,
    experts: tl.constexpr,
    bins: tl.constexpr,
    share: tl.constexpr,
    batch: tl.constexpr,
    chunk: tl.constexpr,
    top_k: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    table, first = (
        (live_tiles, experts_of_tiles, first_tiles, expert_rows),
        tl.program_id(0) * share,
    )
    if counts is None:
        earlier = _histogram(ids, 0, first, experts, bins, batch)
        sizes = earlier + _histogram(ids, first, pairs, experts, bins, batch)
    else:
        earlier, sizes = _add_up(counts, bins, batch)
    next_rows = _write_table(table, sizes, tile_rows) * tile_rows + earlier

    place = tl.arange(0, chunk)
    for start in range(0, share, chunk):
        pair = first + start + place
        expert, is_routed = _load_experts(ids, pair, pairs, experts)
        is_ahead = (expert[:, None] == expert[None, :]) & (place[:, None] < place[None, :])
        row = tl.gather(next_rows, tl.where(is_routed, expert, 0), 0)
        row += tl.sum(is_ahead.to(tl.int32), 0)
        tl.store(row_of_pair + pair, tl.where(is_routed, row, -1), pair < pairs)
        tl.store(token_of_row + row, pair // top_k, is_routed)
        if share > chunk:
            next_rows += tl.histogram(expert, bins, is_routed)


@triton.jit
def _load_experts(
    ids: tl.tensor, pair: tl.tensor, end: tl.tensor, experts: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    expert = tl.load(ids + pair, pair < end, -1)
    return expert, (expert >= 0) & (expert < experts)


@triton.jit
def _histogram(
    ids: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    experts: tl.constexpr,
    bins: tl.constexpr,
    batch: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((bins,), tl.int32)
    for start in range(first, end, batch):
        expert, is_routed = _load_experts(ids, start + tl.arange(0, batch), end, experts)
        counts += tl.histogram(expert, bins, is_routed)
    return counts


@triton.jit
def _add_up(
    counts: tl.tensor, bins: tl.constexpr, batch: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The counts of the blocks before this one, and those of all."""
    earlier, sizes = tl.zeros((bins,), tl.int32), tl.zeros((bins,), tl.int32)
    for start in range(0, tl.num_programs(0), batch):
        block = start + tl.arange(0, batch)[:, None]
        some = tl.load(counts + block * bins + tl.arange(0, bins), block < tl.num_programs(0), 0)
        earlier += tl.sum(tl.where(block < tl.program_id(0), some, 0), 0)
        sizes += tl.sum(some, 0)
    return earlier, sizes


@triton.jit
def _write_table(table: tl.tuple, sizes: tl.tensor, tile_rows: tl.constexpr) -> tl.tensor:
    """Each block writes every expert's n-th tile for some n. Returns the experts' first tiles."""
    tile_counts = (sizes + (tile_rows - 1)) // tile_rows
    tile_ends, expert = tl.cumsum(tile_counts, 0), tl.arange(0, sizes.shape[0])
    first_tile = tile_ends - tile_counts
    live_tiles, experts, first_tiles, expert_rows = table
    tl.store(live_tiles, tl.sum(tile_counts, 0), tl.program_id(0) == 0)
    for n in range(tl.program_id(0), tl.max(tile_counts, 0), tl.num_programs(0)):
        tl.store(experts + first_tile + n, expert, n < tile_counts)
        tl.store(first_tiles + first_tile + n, first_tile, n < tile_counts)
        tl.store(expert_rows + first_tile + n, sizes, n < tile_counts)
    return first_tile
