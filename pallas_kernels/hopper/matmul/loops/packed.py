"""8-bit and 4-bit codes, decoded in registers into wgmma's tall operand."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import WORDS, Operands, Quantized, Ref
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import PER_ROW, along
from pallas_kernels.hopper.matmul import decode
from pallas_kernels.hopper.matmul.loops.base import MainLoop
from pallas_kernels.hopper.matmul.ring import Copy
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic
from pallas_kernels.hopper.matmul.trade import Trade

# TMA is slow on short runs, so it sees the words of this many columns as one, the longest it takes.
RUN_COLUMNS = 32
_RUN_WORDS = RUN_COLUMNS * WORDS

# From a stage and how many of its inputs count, to a chunk's weights, 64 inputs a time.
type Source = Callable[[jax.Array, int], Iterator[Any]]


class Chunk(NamedTuple):
    """64 columns of a tile."""

    matrix: jax.Array | int
    column: jax.Array | int


def in_runs(w: Quantized) -> Quantized:
    return dataclasses.replace(w, codes=w.codes.reshape(*w.codes.shape[:2], -1, _RUN_WORDS))


def _per_group(weights: Quantized) -> dict[str, Ref]:
    """The arrays that decoding needs. A scale for a whole column can wait for the sum."""
    arrays = {"zero_points": weights.zero_points, "scales": weights.coding.group and weights.scales}
    return {name: array for name, array in arrays.items() if array is not None}


@dataclasses.dataclass(frozen=True)
class PackedLoop(MainLoop):
    trade: Trade | None

    @classmethod
    def scratch(cls, operands: Operands, tactic: HopperTactic, out_dtypes: Any) -> dict[str, Any]:
        trade = Trade.scratch() if tactic.trades else None
        return super().scratch(operands, tactic, out_dtypes) | {"trade": trade}

    @staticmethod
    def prepare(operands: Operands) -> Operands:
        shared = operands.shared and (tuple(map(in_runs, operands.shared[0])), operands.shared[1])
        return operands._replace(weights=tuple(map(in_runs, operands.weights)), shared=shared)

    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        assert tactic.swap
        coding, each = operands.coding, (tactic.stages, len(operands.weights))
        depth = min(tactic.depth, operands.weights[0].inputs)
        blocks, groups = depth // coding.block_depth, coding.groups_in(depth)
        runs = tactic.tile_columns // RUN_COLUMNS
        return {"codes": plgpu.SMEM((*each, blocks, runs, _RUN_WORDS), jnp.uint32)} | {
            name: plgpu.SMEM((*each, groups, tactic.tile_columns), array.dtype)
            for name, array in _per_group(operands.weights[0]).items()
        }

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        for i, weights in enumerate(self.operands.weights):
            # Each array, with the inputs and the columns that one of its entries covers.
            arrays = [("codes", weights.codes, weights.coding.block_depth, RUN_COLUMNS)]
            arrays += [(*item, weights.coding.group, 1) for item in _per_group(weights).items()]
            for name, source, inputs, columns in arrays:
                target = self.weights_smem[name].at[stage, i]
                down = pl.ds(lax.div(offset, jnp.int32(inputs)) if inputs else 0, target.shape[0])
                across = pl.ds(lax.div(tile.column, jnp.int32(columns)), target.shape[1])
                yield source.at[tile.expert, down, across], target

    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        totals = self._products(first_step, tile, self._chunks(consumer))
        return totals if self.trade is None else self.trade(totals[0], consumer)

    def _products(self, first_step: jax.Array, tile: Tile, chunks: list[Chunk]) -> list[jax.Array]:
        sources = [functools.partial(self._decode, chunk) for chunk in chunks]
        return self._sum(first_step, tile, chunks, sources)

    def _chunks(self, consumer: jax.Array) -> list[Chunk]:
        if self.tactic.trades:
            return [Chunk(consumer, 0)]
        width = self.tactic.consumer_columns
        return [
            Chunk(i, consumer * width + column)
            for i in range(len(self.operands.weights))
            for column in range(0, width, CHUNK)
        ]

    def _sum(
        self, first_step: jax.Array, tile: Tile, chunks: list[Chunk], sources: Sequence[Source]
    ) -> list[jax.Array]:
        tactic = self.tactic

        def accumulate(depth: int, step_in_tile: Any, totals: list[jax.Array]) -> list[jax.Array]:
            stage = self.ring.acquire(first_step + step_in_tile)
            streams = [source(stage, depth) for source in sources]
            for part, j in self._turns(depth // CHUNK, len(chunks)):
                totals[j] = self._start(totals[j], next(streams[j]), stage, part)
                plgpu.wgmma_wait(1)  # Frees the registers of the operand before this one.
                if part == j == 0:
                    self.ring.release_before(first_step, step_in_tile)
            # The last wgmma runs on while the next step is decoded. With one chunk, ptxas would
            # then serialise them all.
            return totals if len(chunks) > 1 else ptx.finish_wgmma(totals)

        def load_factors() -> list[jax.Array]:
            return [
                self._from_matrix(functools.partial(self._factor, tile), chunk) for chunk in chunks
            ]

        # The loop hides these loads, but a tall tile's has no registers to spare for them.
        factors = load_factors() if tactic.is_short else None
        totals = [ptx.zero_accumulator((CHUNK, tactic.tile_rows)) for _ in chunks]
        # Decoding is the cost here, so a last step stops at the end of the weights.
        rest = self.operands.weights[0].inputs % tactic.depth if tactic.split_k == 1 else 0
        if whole_steps := self.steps - bool(rest):
            totals = lax.fori_loop(
                0, whole_steps, functools.partial(accumulate, tactic.depth), totals
            )
        if rest:
            totals = accumulate(rest, whole_steps, totals)
        factors = factors or load_factors()
        totals = ptx.finish_wgmma(totals)
        self.ring.release_before(first_step, self.steps)
        return [
            total * (along(factor, total.shape, 0) if factor.ndim else factor)
            for total, factor in zip(totals, factors, strict=True)
        ]

    @staticmethod
    def _turns(parts: int, chunks: int) -> list[tuple[int, int]]:
        """The order of a step's wgmmas, by their 64 inputs and their chunk."""
        return [(part, j) for part in range(parts) for j in range(chunks)]

    def _start(self, total: jax.Array, weights: Any, stage: jax.Array, part: int) -> jax.Array:
        return ptx.wgmma_from_registers(total, weights, self.x_smem.at[stage, part])

    def _decode(self, chunk: Chunk, stage: jax.Array, depth: int) -> Iterator[jax.Array]:
        load_words = functools.partial(ptx.load_words, shape=(CHUNK, WORDS))
        words, groups = self._read(chunk, stage, depth, load_words)
        return decode.operands(self.operands.coding, self.operands.x.dtype, words, groups)

    def _read(
        self, chunk: Chunk, stage: jax.Array, depth: int, load_words: Callable[[Ref], jax.Array]
    ) -> tuple[list[jax.Array], list[dict[str, jax.Array]]]:
        """Each block's codes and each group's scales, all at once so that the loads overlap."""
        smem = {name: buffer.at[stage, chunk.matrix] for name, buffer in self.weights_smem.items()}
        runs = pl.ds(lax.div(chunk.column, jnp.int32(RUN_COLUMNS)), CHUNK // RUN_COLUMNS)

        def group_of(group: int) -> dict[str, jax.Array]:
            at = group, pl.ds(chunk.column, CHUNK)
            return {
                name: plgpu.load(buffer.at[at], layout=PER_ROW, optimized=False)
                for name, buffer in smem.items()
                if name != "codes"
            }

        coding = self.operands.coding
        words = [load_words(smem["codes"].at[i, runs]) for i in range(depth // coding.block_depth)]
        return words, [group_of(group) for group in range(coding.groups_in(depth))]

    def _from_matrix(self, read: Callable[[Quantized, Any], jax.Array], chunk: Chunk) -> Any:
        """`read(matrix, column)`, for arrays in global memory."""
        if isinstance(chunk.matrix, int):
            return read(self.operands.weights[chunk.matrix], chunk.column)
        first, second = (functools.partial(read, w, chunk.column) for w in self.operands.weights)
        return lax.cond(chunk.matrix == 0, first, second)

    def _factor(self, tile: Tile, weights: Quantized, column: jax.Array) -> jax.Array:
        """What decoding left out of 64 columns: a number, or one for each."""
        factor = decode.shortfall(weights.coding, self.operands.x.dtype)
        if weights.global_scale is not None:
            return weights.global_scale[tile.expert] * factor
        if weights.coding.group is None:
            # A chunk past the edge is never stored; it must only not read out of bounds.
            first = jnp.minimum(tile.column + column, weights.scales.shape[2] - CHUNK)
            scales_gmem = weights.scales.at[tile.expert, 0, pl.ds(first, CHUNK)]
            return plgpu.load(scales_gmem, layout=PER_ROW, optimized=False)
        return jnp.float32(factor)
