"""Each expert's `gatheredᵀ @ padded`, summed over its rows.

One block computes a piece of the output from start to end, so nothing is atomic.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Gpu, Ref, TileTable, expert_spans, shaped
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import NOWHERE, ROW_TILING, SQUARE_TILING, divide_up
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.matmul.backlog import Backlog
from pallas_kernels.hopper.matmul.epilogue import chunks_of
from pallas_kernels.hopper.matmul.ring import Ring, specialize
from pallas_kernels.hopper.matmul.schedule import each_position
from pallas_kernels.hopper.matmul.store import Staging
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic


class _Tile(NamedTuple):
    """A piece of one expert's gradient."""

    expert: jax.Array
    row: jax.Array  # Where the rows to sum over start, in the sorted buffer.
    live_rows: jax.Array
    top: jax.Array  # Its place along M.
    column: jax.Array


@functools.partial(jax.jit, static_argnames=("experts", "transpose", "tactic", "gpu"))
def weight_gradient(
    x: jax.Array,
    gather: jax.Array,
    padded: jax.Array,
    table: TileTable,
    *,
    experts: int,
    transpose: bool = False,
    tactic: HopperTactic,
    gpu: Gpu,
) -> jax.Array:
    """Returns [E, M, N], or [E, N, M] if `transpose`. An expert with no rows gets zeros.

    Args:
      x: [any, M], 16-bit.
      gather: For each row of `padded`, its row of `x`.
      padded: A sorted buffer [rows, N], whose padding rows are finite.
      table: Its tiles, whose height is a multiple of 64.
      experts: E.
      transpose: Whether to store each matrix transposed.
      tactic: One that does not swap. Its rows run along M, and its steps along the sorted rows.
      gpu: The card.
    """
    height, width = x.shape[1], padded.shape[1]
    grid = experts, pl.cdiv(width, tactic.tile_columns), pl.cdiv(height, tactic.tile_rows)
    tiles = grid[0] * grid[1] * grid[2]

    def body(
        inputs: Any,
        out_gmem: Ref,
        *,
        x_smem: Ref,
        padded_smem: Ref,
        staging_smem: Ref,
        **barriers: Ref,
    ) -> None:
        x_gmem, gather_gmem, padded_gmem, (first_rows_gmem, sizes_gmem) = inputs
        ring, consumer = Ring(tactic.stages, True, **barriers), lax.axis_index("warpgroup")

        def each_tile(work: Any, state: Any) -> Any:
            def run(position: jax.Array, state: Any) -> Any:
                expert, across, down = _unravel(position, grid)
                row, size = pl.multiple_of(first_rows_gmem[expert], CHUNK), sizes_gmem[expert]
                top, column = down * tactic.tile_rows, across * tactic.tile_columns
                return work(_Tile(expert, row, size, top, column), state)

            return each_position(tiles, run, state)

        def load(tile: _Tile, first_step: jax.Array) -> jax.Array:
            steps, (offsets, layout) = divide_up(tile.live_rows, CHUNK), ptx.row_offsets(CHUNK)

            def fill(i: jax.Array, rows: jax.Array) -> jax.Array:
                # The next step's indices load while this one waits for its stage.
                next_rows = ptx.take(
                    gather_gmem, tile.row + (i + 1) * CHUNK + offsets, layout=layout
                )
                rows = jnp.where(i * CHUNK + offsets < tile.live_rows, rows, NOWHERE)
                at = pl.ds(tile.row + i * CHUNK, CHUNK), pl.ds(tile.column, tactic.tile_columns)
                stage = ring.stage(first_step + i)
                copy = padded_gmem.at[at], padded_smem.at[stage]
                ring.fill(first_step + i, [copy], (x_gmem, rows, tile.top, x_smem.at[stage]))
                return next_rows

            lax.fori_loop(0, steps, fill, ptx.take(gather_gmem, tile.row + offsets, layout=layout))
            return first_step + steps

        def start(total: jax.Array, stage: jax.Array, part: jax.Array) -> jax.Array:
            gathered = ptx.Shared(x_smem.at[stage, part], ROW_TILING)
            return ptx.wgmma(total, gathered.T, ptx.Shared(padded_smem.at[stage], SQUARE_TILING))

        def multiply(ring: Ring, first_step: jax.Array, tile: _Tile) -> tuple[Any, Any]:
            steps, shape = divide_up(tile.live_rows, CHUNK), (CHUNK, tactic.tile_columns)
            totals = ring.accumulate(first_step, steps, shape, [consumer], start)
            return steps, chunks_of(totals, axis=1)

        def place(tile: _Tile, i: int) -> tuple[Ref, jax.Array, jax.Array]:
            down, across = tile.top + consumer * CHUNK, tile.column + i * CHUNK
            return out_gmem.at[tile.expert], *((across, down) if transpose else (down, across))

        chunks = tactic.tile_columns // CHUNK
        backlog = Backlog(_Tile, staging_smem, consumer, chunks, place, transpose)
        specialize(
            lambda: ring.close(each_tile(load, jnp.int32(0))),
            lambda: backlog.run(each_tile, ring, multiply),
            tactic,
        )

    x_shape = tactic.stages, tactic.consumers, CHUNK, CHUNK
    padded_shape = tactic.stages, CHUNK, tactic.tile_columns
    result: jax.Array = launch(
        body,
        (x, gather, padded, expert_spans(table, experts, len(padded) // len(table.expert))),
        name="moe_weight_gradient",
        outputs=shaped(
            (experts, width, height) if transpose else (experts, height, width), x.dtype
        ),
        blocks=min(gpu.sms, tiles),
        warpgroups=tactic.consumers + 1,
        scratch={
            "x_smem": plgpu.SMEM(x_shape, x.dtype, transforms=ROW_TILING),
            "padded_smem": plgpu.SMEM(padded_shape, x.dtype, transforms=SQUARE_TILING),
            "staging_smem": Staging.scratch(tactic, x.dtype),
            **Ring.barriers(tactic.stages, copies=2, consumers=tactic.consumers),
        },
        auto_barriers=False,
        dependent=tactic.is_dependent,
    )
    return result


def _unravel(index: jax.Array, shape: tuple[int, int, int]) -> tuple[jax.Array, ...]:
    rest, last = lax.div(index, jnp.int32(shape[2])), lax.rem(index, jnp.int32(shape[2]))
    return lax.div(rest, jnp.int32(shape[1])), lax.rem(rest, jnp.int32(shape[1])), last
