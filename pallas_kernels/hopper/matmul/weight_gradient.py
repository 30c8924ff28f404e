"""Each expert's `leftᵀ @ right`, summed over its rows, in 16 bits or in fp8.

One block computes a piece of the output from start to end, so no two add to the same place.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.contract import (
    E4M3,
    FP8_BLOCK,
    Columns,
    Gpu,
    Ref,
    TileTable,
    expert_spans,
    round_up,
    shaped,
)
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import (
    NOWHERE,
    PER_ROW,
    ROW_TILING,
    SQUARE_TILING,
    SWIZZLE_BYTES,
    along,
    divide_up,
    full,
    row_tiling,
)
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.matmul.backlog import Backlog
from pallas_kernels.hopper.matmul.ring import Ring, specialize
from pallas_kernels.hopper.matmul.schedule import EachTile, each_position
from pallas_kernels.hopper.matmul.store import Staging
from pallas_kernels.hopper.matmul.tactic import BARRIER_BYTES, CHUNK, HopperTactic

_MOST_STAGED = 4  # Chunks of one consumer.
_BAND_TILES = 16  # The tiles that run together then make a square, which reads the fewest bytes.


class _Tile(NamedTuple):
    """A piece of one expert's gradient."""

    expert: jax.Array
    row: jax.Array  # Where the rows to sum over start, in the sorted buffer.
    live_rows: jax.Array
    top: jax.Array  # Its place along M.
    column: jax.Array


@functools.partial(
    jax.jit, static_argnames=("experts", "transpose", "tactic", "gpu", "dtype", "columns", "name")
)
def weight_gradient(
    x: jax.Array,
    gather: jax.Array | None,
    padded: jax.Array,
    table: TileTable,
    *,
    experts: int,
    transpose: bool = False,
    tactic: HopperTactic,
    gpu: Gpu,
    dtype: DTypeLike | None = None,
    onto: jax.Array | None = None,
    columns: int | None = None,
    name: str = "moe_weight_gradient",
) -> jax.Array:
    """Returns [E, M, N], or [E, N, M] if `transpose`. An expert with no rows gets zeros.

    Args:
      x: [any, M], 16-bit.
      gather: For each row of `padded`, its row of `x`. With None, `x` is sorted too.
      padded: A sorted buffer [rows, N], whose padding rows are finite.
      table: Its tiles, whose height is a multiple of 64.
      experts: E.
      transpose: Whether to store each matrix transposed.
      tactic: One that does not swap. Its rows run along M, and its steps along the sorted rows.
      gpu: The card.
      dtype: Of the result: by default that of `x`, or float32.
      onto: A float32 sum, which the result is added to in place.
      columns: How many of `padded` matter, if that is known. The result may still have more.
      name: What profilers call the kernel.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    width = round_up(columns or padded.shape[1], SWIZZLE_BYTES // dtype.itemsize)
    output = _Output((experts, x.shape[1], width), dtype, tactic, transpose, onto is not None)

    def load(inputs: Any, smem: Any, ring: Ring, tile: _Tile, first_step: jax.Array) -> jax.Array:
        (x_gmem, gather_gmem, padded_gmem), (x_smem, padded_smem) = inputs, smem
        steps, (offsets, layout) = divide_up(tile.live_rows, CHUNK), ptx.row_offsets(CHUNK)

        def sources(i: jax.Array | int) -> jax.Array:
            rows = tile.row + i * CHUNK + offsets
            return rows if gather_gmem is None else ptx.take(gather_gmem, rows, layout=layout)

        def fill(i: jax.Array, rows: jax.Array) -> jax.Array:
            next_rows = sources(i + 1)  # They load while this step waits for its stage.
            rows = jnp.where(i * CHUNK + offsets < tile.live_rows, rows, NOWHERE)
            at = pl.ds(tile.row + i * CHUNK, CHUNK), pl.ds(tile.column, tactic.tile_columns)
            stage = ring.stage(first_step + i)
            copy = padded_gmem.at[at], padded_smem.at[stage]
            ring.fill(first_step + i, [copy], (x_gmem, rows, tile.top, x_smem.at[stage]))
            return next_rows

        lax.fori_loop(0, steps, fill, sources(0))
        return first_step + steps

    def consume(smem: Any, ring: Ring, each_tile: EachTile[_Tile], backlog: Backlog[_Tile]) -> None:
        x_smem, padded_smem = smem

        def start(total: jax.Array, stage: jax.Array, part: jax.Array) -> jax.Array:
            gathered = ptx.Shared(x_smem.at[stage, part], ROW_TILING)
            right = ptx.Shared(padded_smem.at[stage], SQUARE_TILING)
            return ptx.wgmma(total, gathered.T, right)

        def multiply(ring: Ring, first_step: jax.Array, tile: _Tile) -> tuple[Any, Any]:
            steps, shape = divide_up(tile.live_rows, CHUNK), (CHUNK, tactic.tile_columns)
            totals = ring.accumulate(first_step, steps, shape, [backlog.consumer], start)
            return steps, output.chunks(totals)

        backlog.run(each_tile, ring, multiply)

    stages = (
        plgpu.SMEM((tactic.stages, tactic.consumers, CHUNK, CHUNK), x.dtype, transforms=ROW_TILING),
        plgpu.SMEM((tactic.stages, CHUNK, tactic.tile_columns), x.dtype, transforms=SQUARE_TILING),
    )
    spans = expert_spans(table, experts, len(padded) // len(table.expert))
    return _launch(load, consume, (x, gather, padded), stages, True, spans, output, onto, gpu, name)


@functools.partial(jax.jit, static_argnames=("experts", "tactic", "gpu", "dtype"))
def fp8_weight_gradient(
    left: Columns,
    right: Columns,
    table: TileTable,
    *,
    experts: int,
    tactic: HopperTactic,
    gpu: Gpu,
    dtype: DTypeLike,
    onto: jax.Array | None = None,
) -> jax.Array:
    """`weight_gradient` on the fp8 tensor cores. M and N are multiples of 128.

    Each tile of rows starts a fresh sum, which is scaled and then added to the total in float32.
    """
    shape = experts, left.scales.shape[1], right.scales.shape[1]
    output = _Output(shape, jnp.dtype(dtype), tactic, adds=onto is not None)
    sides, starts = (
        (tactic.tile_rows, tactic.tile_columns),
        range(0, tactic.tile_columns, FP8_BLOCK),
    )

    def load(inputs: Any, smem: Any, ring: Ring, tile: _Tile, first_step: jax.Array) -> jax.Array:
        @pl.loop(0, steps := divide_up(tile.live_rows, FP8_BLOCK))
        def _(i: jax.Array) -> None:
            index, stage = lax.div(tile.row, jnp.int32(FP8_BLOCK)) + i, ring.stage(first_step + i)
            places = map(pl.ds, (tile.top, tile.column), sides)
            copies = [
                (source.at[index, place], target.at[stage])
                for sources, targets, place in zip(inputs, smem, places, strict=True)
                for source, target in zip(sources, targets, strict=True)
            ]
            ring.fill(first_step + i, copies)

        return first_step + steps

    def consume(smem: Any, ring: Ring, each_tile: EachTile[_Tile], backlog: Backlog[_Tile]) -> None:
        own_rows, layout = pl.ds(backlog.consumer * CHUNK, CHUNK), plgpu.Layout.WGMMA

        def add(step: jax.Array, sums: Any) -> Any:
            (totals, product), stage = sums, ring.acquire(step)
            left, right = jax.tree.map(lambda ref: ref.at[stage], smem)
            of_rows = plgpu.load(left.scales.at[own_rows], layout=PER_ROW, optimized=False)
            for j, span in enumerate(pl.ds(start, FP8_BLOCK) for start in starts):
                product = ptx.byte_product(product, left.codes.at[own_rows], right.codes.at[span])
                of_columns = plgpu.load(
                    right.scales.at[span], layout=layout.reduce(0), optimized=False
                )
                scaled = product * along(of_columns, product.shape, 1)
                totals[j] += scaled * along(of_rows, product.shape, 0)
            ring.release(step)
            return totals, product

        def work(tile: _Tile, first_step: jax.Array) -> jax.Array:
            end = first_step + divide_up(tile.live_rows, FP8_BLOCK)
            zeros = full((CHUNK, FP8_BLOCK), jnp.float32(0), layout)
            totals, _ = lax.fori_loop(first_step, end, add, ([zeros] * len(starts), zeros))
            for i, chunk in enumerate(output.chunks(totals)):  # No registers are left to hold any.
                backlog.send(tile, i, chunk)
            return end

        each_tile(work, jnp.int32(0))

    def buffers(size: int) -> Columns:
        codes: Any = plgpu.SMEM((tactic.stages, size, FP8_BLOCK), E4M3, transforms=row_tiling(E4M3))
        scales: Any = plgpu.SMEM((tactic.stages, size), jnp.float32)
        return Columns(codes, scales)

    stages, spans = (
        tuple(map(buffers, sides)),
        expert_spans(table, experts, FP8_BLOCK),
    )
    return _launch(load, consume, (left, right), stages, False, spans, output, onto, gpu)


@dataclasses.dataclass(frozen=True)
class _Output:
    """How the gradient is cut up: into tiles, and those into chunks that are 128 bytes wide."""

    shape: tuple[int, int, int]  # [E, M, N]
    dtype: jnp.dtype
    tactic: HopperTactic
    transpose: bool = False
    adds: bool = False

    @property
    def grid(self) -> tuple[int, int, int]:
        (experts, height, width), tactic = self.shape, self.tactic
        return experts, pl.cdiv(width, tactic.tile_columns), pl.cdiv(height, tactic.tile_rows)

    @property
    def chunk_width(self) -> int:
        return SWIZZLE_BYTES // self.dtype.itemsize

    def chunks(self, totals: list[jax.Array]) -> list[jax.Array]:
        width = self.chunk_width
        return [each[:, i : i + width] for each in totals for i in range(0, each.shape[1], width)]

    def staging(self, spare_bytes: int) -> dict[str, Any]:
        """As many buffers as fit, in a number that divides a consumer's chunks."""
        shape, consumers = (CHUNK, self.chunk_width), self.tactic.consumers
        fitting = min(_MOST_STAGED, spare_bytes // (consumers * CHUNK * SWIZZLE_BYTES))
        buffers = math.gcd(2 ** int(math.log2(fitting)), self.tactic.tile_columns // shape[1])
        whole = consumers, buffers, *shape[:: -1 if self.transpose else 1]
        return {self.dtype.name: plgpu.SMEM(whole, self.dtype, transforms=row_tiling(self.dtype))}

    def backlog(self, out_gmem: Ref, staging_smem: Any) -> Backlog[_Tile]:
        consumer, order = lax.axis_index("warpgroup"), -1 if self.transpose else 1

        def store(staging: Staging, tile: _Tile, i: int, values: jax.Array) -> None:
            row, column = (tile.top + consumer * CHUNK, tile.column + i * self.chunk_width)[::order]
            staging.send(values, out_gmem.at[tile.expert], row, column, self.transpose, self.adds)

        chunks = self.tactic.tile_columns // self.chunk_width
        return Backlog(_Tile, staging_smem, consumer, chunks, store, self.transpose)


def _launch(
    load: Callable[[Any, Any, Ring, _Tile, jax.Array], jax.Array],
    consume: Callable[[Any, Ring, EachTile[_Tile], Backlog[_Tile]], None],
    inputs: Any,
    stages: Any,
    copies_rows: bool,
    spans: tuple[jax.Array, jax.Array],
    output: _Output,
    onto: jax.Array | None,
    gpu: Gpu,
    name: str = "moe_weight_gradient",
) -> jax.Array:
    """`stages` is a pytree of buffers, each of which gets one copy in each step."""
    tactic, tiles, buffers = output.tactic, math.prod(output.grid), jax.tree.leaves(stages)

    def body(refs: Any, out_gmem: Ref, *, smem: Any, staging_smem: Any, **barriers: Ref) -> None:
        inputs, (first_rows_gmem, sizes_gmem), onto_gmem = refs
        ring = Ring(tactic.stages, copies_rows, **barriers)
        backlog = output.backlog(onto_gmem if output.adds else out_gmem, staging_smem)

        def each_tile(work: Any, state: Any) -> Any:
            def run(position: jax.Array, state: Any) -> Any:
                expert, across, down = _unravel(position, output.grid)
                row, size = pl.multiple_of(first_rows_gmem[expert], CHUNK), sizes_gmem[expert]
                top, column = down * tactic.tile_rows, across * tactic.tile_columns
                return work(_Tile(expert, row, size, top, column), state)

            return each_position(tiles, run, state)

        specialize(
            lambda: ring.close(
                each_tile(functools.partial(load, inputs, smem, ring), jnp.int32(0))
            ),
            lambda: consume(smem, ring, each_tile, backlog),
            tactic,
        )

    used = sum(math.prod(each.shape) * jnp.dtype(each.dtype).itemsize for each in buffers)
    (experts, *sides), total = output.shape, None if onto is None else jax.new_ref(onto)
    result = shaped((experts, *sides[:: -1 if output.transpose else 1]), output.dtype)
    written = launch(
        body,
        (inputs, spans, total),
        name=name,
        outputs=None if output.adds else result,
        blocks=min(gpu.sms, tiles),
        warpgroups=tactic.consumers + 1,
        scratch={
            "smem": stages,
            "staging_smem": output.staging(gpu.smem_bytes - used - BARRIER_BYTES),
            **Ring.barriers(tactic.stages, len(buffers), tactic.consumers),
        },
        auto_barriers=False,
        dependent=tactic.is_dependent,
    )
    return written if total is None else jax.freeze(total)


def _unravel(position: jax.Array, grid: tuple[int, int, int]) -> tuple[jax.Array, ...]:
    """An expert, and a tile's place along N and along M. A band of M sweeps over all of N."""
    _, across, down = map(jnp.int32, grid)
    expert, in_expert = lax.div(position, across * down), lax.rem(position, across * down)
    band_start = lax.div(in_expert, across * _BAND_TILES) * _BAND_TILES
    height, in_band = jnp.minimum(_BAND_TILES, down - band_start), in_expert - band_start * across
    return expert, lax.div(in_band, height), band_start + lax.rem(in_band, height)
