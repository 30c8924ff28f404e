"""Quantised weights in the backward pass, which sums along the axis that their layout does not.

The consumers decode each step's codes into shared memory while the step before is being multiplied.
From there on, the weights are like plain ones.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import FP8_BLOCK, WORDS, Operands, Quantized, Ref, Transposed
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import PER_ROW, ROW_TILING, along, row_tiling
from pallas_kernels.hopper.matmul import decode
from pallas_kernels.hopper.matmul.epilogue import chunks_of
from pallas_kernels.hopper.matmul.loops.dense import TransposedLoop
from pallas_kernels.hopper.matmul.loops.packed import RUN_COLUMNS, in_runs
from pallas_kernels.hopper.matmul.ring import Copy, Ring
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, DECODED_BUFFERS, HopperTactic


@dataclasses.dataclass(frozen=True)
class DecodingLoop(TransposedLoop):
    """A tile's columns are the matrix's inputs, and a step covers 64 of its own columns."""

    codes_smem: dict[str, Ref]  # By the fields of `Quantized`.
    decoded: Ref  # Keeps a consumer from multiplying before the other has decoded its half.

    @staticmethod
    def prepare(operands: Operands) -> Operands:
        def prepared(w: Transposed) -> Transposed:
            return Transposed(_with_scales_by_column(w.matrices))

        plus = tuple((x, prepared(w)) for x, w in operands.plus)
        return operands._replace(weights=(prepared(operands.weights[0]),), plus=plus)

    @staticmethod
    def weights_scratch(operands: Operands, tactic: HopperTactic) -> Any:
        shape = DECODED_BUFFERS, tactic.tile_columns, CHUNK
        return plgpu.SMEM(shape, operands.x.dtype, transforms=ROW_TILING)

    @classmethod
    def scratch(cls, operands: Operands, tactic: HopperTactic, out_dtypes: Any) -> dict[str, Any]:
        assert (tactic.consumers, tactic.tile_columns % (2 * CHUNK)) == (2, 0)
        w, buffers = operands.weights[0].matrices, {}
        for name, (array, inputs) in _arrays_of(w).items():
            count = pl.cdiv(tactic.tile_columns, inputs or tactic.tile_columns)
            if name != "codes":  # TMA wants each stage to start on 128 bytes.
                buffers[name] = plgpu.SMEM((tactic.stages, max(2, count), CHUNK), array.dtype)
            elif w.coding.is_packed:
                shape = tactic.stages, count, CHUNK // RUN_COLUMNS, array.shape[3]
                buffers[name] = plgpu.SMEM(shape, array.dtype)
            else:
                shape = tactic.stages, count, CHUNK, FP8_BLOCK
                buffers[name] = plgpu.SMEM(shape, array.dtype, transforms=row_tiling(array.dtype))
        return super().scratch(operands, tactic, out_dtypes) | {
            "codes_smem": buffers,
            "decoded": plgpu.Barrier(num_arrivals=tactic.consumers),
            "barriers": Ring.barriers(
                tactic.stages, len(buffers) + (2 if operands.is_padded else 1), tactic.consumers
            ),
        }

    @staticmethod
    def copies(operands: Operands) -> int:
        return len(_arrays_of(operands.weights[0].matrices))

    def weight_copies(self, tile: Tile, offset: jax.Array, stage: jax.Array) -> Iterator[Copy]:
        w, width = self.operands.weights[0].matrices, self.tactic.tile_columns
        for name, (array, inputs) in _arrays_of(w).items():
            count, columns = pl.cdiv(width, inputs or width), w.scales.shape[2] // array.shape[2]
            down = pl.ds(lax.div(tile.column, jnp.int32(inputs)) if inputs else 0, count)
            across = pl.ds(lax.div(offset, jnp.int32(columns)), CHUNK // columns)
            yield array.at[tile.expert, down, across], self.codes_smem[name].at[stage, :count]

    def multiply(self, first_step: jax.Array, tile: Tile, consumer: jax.Array) -> list[jax.Array]:
        rows = pl.ds(consumer * CHUNK, CHUNK)

        def add(i: jax.Array, total: jax.Array) -> jax.Array:
            step, has_next = first_step + i, i + 1 < self.steps
            plgpu.barrier_arrive(self.decoded)
            plgpu.barrier_wait(self.decoded)
            # Starting a wgmma takes most of its time. So one consumer decodes first, and one last.
            pl.when(has_next & (consumer == 1))(lambda: self._decode(step + 1, consumer))
            x = ptx.Shared(self.x_smem.at[self.ring.stage(step), 0, rows], ROW_TILING)
            weights_smem = self._buffer(step).at[: self.tactic.tile_columns]
            total = ptx.wgmma(total, x, ptx.Shared(weights_smem, ROW_TILING).T)
            plgpu.wgmma_wait(1)
            self.ring.release_before(first_step, i)
            pl.when(has_next & (consumer == 0))(lambda: self._decode(step + 1, consumer))
            return total

        self._decode(first_step, consumer)
        zeros = ptx.zero_accumulator((CHUNK, self.tactic.tile_columns))
        (total,) = ptx.finish_wgmma([lax.fori_loop(0, self.steps, add, zeros)])
        self.ring.release_before(first_step, self.steps)
        return chunks_of(
            [total * decode.shortfall(self.operands.coding, self.x_smem.dtype)], axis=1
        )

    def _buffer(self, step: jax.Array) -> Ref:
        return self.weights_smem.at[lax.rem(step, jnp.int32(self.weights_smem.shape[0]))]

    def _decode(self, step: jax.Array, consumer: jax.Array) -> None:
        """Waits for a step's codes, and decodes this consumer's half of them."""
        stage, half = self.ring.acquire(step), self.tactic.tile_columns // 2
        smem = {name: each.at[stage] for name, each in self.codes_smem.items()}
        squares = self._unpacked if self.operands.coding.is_packed else self._scaled
        for i, square in enumerate(squares(smem, first := consumer * half, half)):
            target_smem = self._buffer(step).at[pl.ds(first + i * CHUNK, CHUNK)]
            ptx.store_chunk(square, target_smem, transpose=True)
        plgpu.commit_smem()

    def _unpacked(self, smem: dict[str, Ref], first: jax.Array, inputs: int) -> Iterator[jax.Array]:
        """The weights of so many inputs, as squares [64 columns, 64 inputs]."""
        coding, dtype = self.operands.coding, self.operands.x.dtype
        codes_smem, factors_smem = smem.pop("codes"), smem.pop("global_scale", None)
        block, group = (_index(first, size) for size in (coding.block_depth, coding.group))
        words = [
            ptx.load_words(codes_smem.at[block + i], (CHUNK, WORDS))
            for i in range(inputs // coding.block_depth)
        ]
        groups = [
            {name: _by_column(each, group + i) for name, each in smem.items()}
            for i in range(coding.groups_in(inputs))
        ]
        factors = None if factors_smem is None else _by_column(factors_smem, 0)
        return decode.operands(coding, dtype, words, groups, factors)

    def _scaled(self, smem: dict[str, Ref], first: jax.Array, inputs: int) -> Iterator[jax.Array]:
        """`_unpacked` for fp8."""
        scales = _by_column(smem["scales"], _index(first, self.operands.coding.group))
        block_smem = smem["codes"].at[_index(first, FP8_BLOCK)]
        codes = plgpu.load(block_smem, layout=plgpu.Layout.WGMMA, optimized=False)
        halves = [codes[:, start : start + CHUNK].astype(jnp.float32) for start in (0, CHUNK)]
        if inputs == CHUNK:
            halves = [jnp.where(first == 0, halves[0], halves[1])]
        for half in halves:
            yield (half * along(scales, half.shape, 0)).astype(self.operands.x.dtype)


def _with_scales_by_column(w: Quantized) -> Quantized:
    """Scales that span columns are repeated, so that TMA can bring them all with the codes."""
    columns = w.codes.shape[2]
    if not w.coding.is_packed:
        repeats = FP8_BLOCK if w.coding.group else columns // w.scales.shape[2]
        return dataclasses.replace(w, scales=w.scales.repeat(repeats, 2)[..., :columns])
    if w.global_scale is not None:
        w = dataclasses.replace(w, global_scale=w.global_scale[:, None, None].repeat(columns, 2))
    return in_runs(w)


def _arrays_of(w: Quantized) -> dict[str, tuple[Ref, int | None]]:
    """Each with the inputs that one of its entries covers, or None for all."""
    arrays = {
        "codes": (w.codes, w.coding.block_depth if w.coding.is_packed else FP8_BLOCK),
        "scales": (w.scales, w.coding.group),
        "zero_points": (w.zero_points, w.coding.group),
        "global_scale": (w.global_scale, None),
    }
    return {name: entry for name, entry in arrays.items() if entry[0] is not None}


def _index(first_input: jax.Array, size: int | None) -> jax.Array | int:
    return lax.div(first_input, jnp.int32(size)) if size else 0


def _by_column(groups_smem: Ref, group: jax.Array | int) -> jax.Array:
    return plgpu.load(groups_smem.at[group], layout=PER_ROW, optimized=False)
