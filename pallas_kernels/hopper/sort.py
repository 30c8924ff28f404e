"""A stable counting sort of (token, choice) pairs by expert, in one launch.

Blocks never talk to each other. Each counts all the ids for itself, which costs less than a second
launch, and then places its own share of the pairs. There are at most as many blocks as SMs, so the
time stays linear in the number of pairs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Gpu, Ref, Sorted, TileTable, max_tiles, round_up, shaped
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import NOWHERE, WARPGROUP, divide_up, full, iota, strided
from pallas_kernels.hopper.launch import launch

_MAX_WARPGROUPS = 8
_MAX_BATCH = 16 * WARPGROUP  # Ids that a warpgroup has in flight while it counts.


@functools.partial(jax.jit, static_argnames=("experts", "tile_rows", "gpu", "most", "has_shared"))
def sort_by_expert(
    ids: jax.Array,
    *,
    experts: int,
    tile_rows: int,
    gpu: Gpu,
    most: int | None = None,
    has_shared: bool = False,
) -> Sorted:
    """Sorts int32 `ids` [T, k] into tiles. An id outside [0, experts) gets no row.

    The caller may vouch that at `most` so many get one. With `has_shared`, every token has one more
    choice, of the expert with the number `experts`.
    """
    tokens, top_k = len(ids), ids.shape[1] + has_shared
    pairs = tokens * top_k
    share = round_up(pl.cdiv(pairs, gpu.sms), WARPGROUP)
    batch = min(_MAX_BATCH, round_up(pairs, WARPGROUP))
    warpgroups = min(_MAX_WARPGROUPS, pl.cdiv(pairs, batch))
    bins = round_up(experts + has_shared, WARPGROUP)

    def body(
        ids_gmem: Ref,
        out: Sorted,
        *,
        counts_smem: Ref,
        scan_smem: Ref,
        rows_smem: Ref,
        counted: Ref,
    ) -> None:
        warpgroup, first_pair = lax.axis_index("warpgroup"), lax.axis_index("block") * share

        def experts_of(pair: jax.Array) -> jax.Array:
            token = lax.div(pair, jnp.int32(top_k))
            place_in_ids = pair - token if has_shared else pair
            expert = ptx.take(ids_gmem, place_in_ids, layout=strided(pair.size))
            expert = jnp.where((pair < pairs) & (expert >= 0) & (expert < experts), expert, NOWHERE)
            if not has_shared:
                return expert
            is_shared = (pair < pairs) & (pair - token * top_k == top_k - 1)
            return jnp.where(~is_shared, expert, experts)  # Mosaic makes a first scalar unsigned.

        # Pairs before this block's share are counted in one set of bins, the rest in another.
        counts_smem[warpgroup] = full((2 * bins,), jnp.int32(0), strided(2 * bins))

        @pl.loop(warpgroup, pl.cdiv(pairs, batch), step=warpgroups)
        def _count(i: jax.Array) -> None:
            pair = i * batch + iota(batch)
            expert = experts_of(pair)
            is_later = (pair >= first_pair) & (expert != NOWHERE)
            ptx.count(counts_smem.at[warpgroup], jnp.where(is_later, expert + bins, expert))

        # Keeps warpgroup 0 from summing counts that the others are still adding to.
        plgpu.barrier_arrive(counted)
        plgpu.barrier_wait(counted)

        @pl.when(warpgroup == 0)
        def _place() -> None:
            earlier = _sum_rows(counts_smem.at[:, :bins])
            sizes = earlier + _sum_rows(counts_smem.at[:, bins:])
            tile_counts = divide_up(sizes, tile_rows)
            tile_ends = _running_sum(tile_counts, scan_smem)
            first_tile = tile_ends - tile_counts
            _write_table(out.table, first_tile, tile_ends, sizes, pl.cdiv(pairs, tile_rows))
            rows_smem[...] = first_tile * tile_rows + earlier

            @pl.loop(0, share // WARPGROUP)
            def _(i: jax.Array) -> None:
                pair, layout = first_pair + i * WARPGROUP + iota(WARPGROUP), strided(WARPGROUP)
                row = ptx.claim(rows_smem, experts_of(pair))
                ptx.put(out.row_of_pair, pair, values=row, layout=layout)
                ptx.put(
                    out.token_of_row, row, values=lax.div(pair, jnp.int32(top_k)), layout=layout
                )

    tiles = max_tiles(most or pairs, experts + has_shared, tile_rows)
    table = TileTable(_ints(1), _ints(tiles), _ints(tiles), _ints(tiles))
    result: Sorted = launch(
        body,
        ids.ravel(),
        name="moe_sort",
        outputs=Sorted(table, _ints(tiles * tile_rows), _ints(pairs)),
        blocks=pl.cdiv(pairs, share),
        warpgroups=warpgroups,
        scratch={
            "counts_smem": plgpu.SMEM((warpgroups, 2 * bins), jnp.int32),
            "scan_smem": plgpu.SMEM((2 * bins,), jnp.int32),
            "rows_smem": plgpu.SMEM((bins,), jnp.int32),
            "counted": plgpu.Barrier(num_arrivals=warpgroups),
        },
    )
    return result._replace(row_of_pair=result.row_of_pair.reshape(tokens, top_k))


def _ints(size: int) -> Ref:
    return shaped((size,), jnp.int32)


def _load(ref_smem: Ref) -> jax.Array:
    return plgpu.load(ref_smem, layout=strided(ref_smem.shape[0]))


def _sum_rows(ref_smem: Ref) -> jax.Array:
    return functools.reduce(jnp.add, (_load(ref_smem.at[i]) for i in range(ref_smem.shape[0])))


def _running_sum(values: jax.Array, scan_smem: Ref) -> jax.Array:
    """`jnp.cumsum`, by doubling the distance to the neighbour that is added."""
    size = len(values)
    scan_smem[:size] = full((size,), jnp.int32(0), strided(size))
    for doubling in range((size - 1).bit_length()):
        scan_smem[size:] = values
        values += _load(scan_smem.at[pl.ds(size - 2**doubling, size)])
    return values


def _write_table(
    table: TileTable, first_tile: jax.Array, tile_ends: jax.Array, sizes: jax.Array, most: int
) -> None:
    """The blocks share the work: each writes every expert's n-th tile for some n below `most`."""
    block, bins = lax.axis_index("block"), len(sizes)
    expert, layout = iota(bins), strided(bins)
    is_total = (expert == bins - 1) & (block == 0)
    ptx.put(table.live_tiles, jnp.where(is_total, 0, NOWHERE), values=tile_ends, layout=layout)

    @pl.loop(block, most, step=lax.axis_size("block"))
    def _(n: jax.Array) -> None:
        tile = jnp.where(first_tile + n < tile_ends, first_tile + n, NOWHERE)
        ptx.put(table.expert, tile, values=expert, layout=layout)
        ptx.put(table.first_tile, tile, values=first_tile, layout=layout)
        ptx.put(table.expert_rows, tile, values=sizes, layout=layout)
