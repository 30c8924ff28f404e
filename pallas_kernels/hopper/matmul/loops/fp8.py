"""8-bit weights and rows, on the 8-bit tensor cores.

Each step of 128 inputs starts a fresh sum, which is then scaled and added to the total in float32.
That applies the block scales, and keeps the tensor cores' short accumulator from losing bits.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import FP8_BLOCK, OneToken, Operands, Ref, Rows, Transposed
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import PER_ROW, WARPGROUP, along, full, iota, row_tiling, strided
from pallas_kernels.hopper.gather import gather_rows
from pallas_kernels.hopper.matmul.epilogue import chunks_of
from pallas_kernels.hopper.matmul.loops.base import MainLoop
from pallas_kernels.hopper.matmul.ring import Copy
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic

# Rows that the producer gathers make this loop a tenth slower. From this many columns of all
# matrices, and rows of the buffer for each expert, that costs more than a sorted copy does.
_COLUMNS_WORTH_A_COPY, _ROWS_WORTH_A_COPY = 8192, 512


class Fp8Loop(MainLoop):
    @staticmethod
    def prepare(operands: Operands) -> Operands:
        gather, table = operands.gather, operands.table
        if gather is None or isinstance(table, OneToken):
            return operands
        is_wide = len(operands.weights) * operands.columns >= _COLUMNS_WORTH_A_COPY
        if not (is_wide and len(gather) >= _ROWS_WORTH_A_COPY * operands.experts):
            return operands
        x, x_scales = gather_rows(Rows(operands.x, operands.x_scales), gather, table)
        return operands._replace(x=x, x_scales=x_scales, gather=None)

    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        assert tactic.depth == FP8_BLOCK
        assert not tactic.swap
        shape = tactic.stages, len(operands.weights), tactic.tile_columns, FP8_BLOCK
        return plgpu.SMEM(shape, operands.x.dtype, transforms=row_tiling(operands.x.dtype))

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        block = lax.div(offset, jnp.int32(FP8_BLOCK))
        columns = pl.ds(tile.column, self.tactic.tile_columns)
        for i, weights in enumerate(self.operands.weights):
            yield weights.codes.at[tile.expert, block, columns], self.weights_smem.at[stage, i]

    def load(self, first_step: jax.Array, tile: Tile) -> None:
        """Also fetches the weights' scales, which steps bound by arithmetic would wait for."""
        if self.tactic.consumers == 2 and not self.operands.coding.per_column:
            for weights in (w for term in self.operands.terms for w in term.weights):
                for column in range(0, self.tactic.tile_columns, FP8_BLOCK):
                    across = lax.div(tile.column + column, jnp.int32(FP8_BLOCK))
                    at = tile.expert, iota(WARPGROUP), _clamp(across, weights.scales, 2)
                    ptx.prefetch(weights.scales, *at, layout=strided(WARPGROUP))
        super().load(first_step, tile)

    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        terms, columns = self.operands.terms, self.tactic.tile_columns
        zeros = full((CHUNK, min(FP8_BLOCK, columns)), jnp.float32(0), plgpu.Layout.WGMMA)
        sums = [zeros] * (len(self.operands.weights) * pl.cdiv(columns, FP8_BLOCK)), zeros
        for i, term in enumerate(terms):
            loop = dataclasses.replace(self, operands=term)
            sums = loop._add_term(first_step + i * loop.steps, tile, consumer, sums)
        return chunks_of(sums[0], axis=1)

    def _add_term(self, first_step: jax.Array, tile: Tile, consumer: jax.Array, sums: Any) -> Any:
        """`sums` has a total for each span of columns, and the registers of a step's product."""
        operands, tile_columns = self.operands, self.tactic.tile_columns
        width = min(FP8_BLOCK, tile_columns)
        spans = [
            (i, c) for i in range(len(operands.weights)) for c in range(0, tile_columns, width)
        ]
        offsets = consumer * CHUNK + plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=PER_ROW)
        rows = self.source_rows(tile, offsets, PER_ROW)

        def scales_of(step: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            """Of the rows, and of each span. An axis with a single scale repeats it."""
            x_scales_gmem, block = operands.x_scales, self.skipped_steps + step
            assert x_scales_gmem is not None
            of_rows = ptx.take(x_scales_gmem, rows, _clamp(block, x_scales_gmem, 1), layout=PER_ROW)
            if operands.coding.per_column:  # The epilogue applies those.
                return of_rows, []
            of_spans = []
            for i, column in spans:
                gmem = operands.weights[i].scales
                across = lax.div(tile.column + column, jnp.int32(FP8_BLOCK))
                of_spans.append(gmem[tile.expert, _clamp(block, gmem, 1), _clamp(across, gmem, 2)])
            return of_rows, of_spans

        def accumulate(step: jax.Array, carry: Any) -> Any:
            totals, product, (row_scales, span_scales) = carry
            factors = [row_scales * scale for scale in span_scales] or [row_scales] * len(spans)
            stage = self.ring.acquire(first_step + step)
            # A step early to hide the loads, but after `acquire`, whose fence would wait for them.
            next_scales = scales_of(step + 1)
            x_smem = self.x_smem.at[stage, 0, pl.ds(consumer * CHUNK, CHUNK)]
            for j, (i, column) in enumerate(spans):
                weights_smem = self.weights_smem.at[stage, i, pl.ds(column, width)]
                product = ptx.byte_product(product, x_smem, weights_smem)
                if j == len(spans) - 1:
                    self.ring.release(first_step + step)
                totals[j] += product * along(factors[j], product.shape, 0)
            return totals, product, next_scales

        return lax.fori_loop(0, self.steps, accumulate, (*sums, scales_of(jnp.int32(0))))[:2]


class ByteLoop(MainLoop):
    """Plain int8 or fp8 operands, which have no scales."""

    @staticmethod
    def prepare(operands: Operands) -> Operands:
        """wgmma cannot turn 8-bit operands, so [K, N] matrices alone take a pass through memory."""
        (weights,) = operands.weights
        is_turned = isinstance(weights, Transposed)
        return operands if is_turned else operands._replace(weights=(Transposed(weights.mT),))

    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        assert (tactic.depth, tactic.swap, tactic.split_k) == (FP8_BLOCK, False, 1)
        dtype, shape = operands.weights[0].matrices.dtype, (tactic.tile_columns, FP8_BLOCK)
        return plgpu.SMEM((tactic.stages, *shape), dtype, transforms=row_tiling(dtype))

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        (weights,), columns = self.operands.weights, pl.ds(tile.column, self.tactic.tile_columns)
        source = weights.matrices.at[tile.expert, columns, pl.ds(offset, FP8_BLOCK)]
        yield source, self.weights_smem.at[stage]

    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        width = min(FP8_BLOCK, self.tactic.tile_columns)
        spans = [pl.ds(start, width) for start in range(0, self.tactic.tile_columns, width)]
        zero = jnp.int32(0) if self.x_smem.dtype == jnp.int8 else jnp.float32(0)
        zeros = full((CHUNK, width), zero, plgpu.Layout.WGMMA)

        def accumulate(step: jax.Array, sums: Any) -> Any:
            (totals, product), stage = sums, self.ring.acquire(step)
            x_smem = self.x_smem.at[stage, 0, pl.ds(consumer * CHUNK, CHUNK)]
            for j, span in enumerate(spans):
                product = ptx.byte_product(product, x_smem, self.weights_smem.at[stage, span])
                if j == len(spans) - 1:
                    self.ring.release(step)
                totals[j] += product
            return totals, product

        sums = [zeros] * len(spans), zeros
        totals, _ = lax.fori_loop(first_step, first_step + self.steps, accumulate, sums)
        return chunks_of(totals, axis=1)


def _clamp(index: jax.Array, ref: Ref, axis: int) -> jax.Array:
    return jnp.minimum(index, ref.shape[axis] - 1)
