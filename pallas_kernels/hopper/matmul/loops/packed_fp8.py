"""4-bit codes, decoded in registers to e4m3, for rows of e4m3 with one scale each.

A group's scale goes into e4m3 with its codes, so the sum never stops for a scale.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import FP8_BLOCK, Quantized, Ref, round_up
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import PER_LANE, PER_ROW, WARP, Layout, along, bits_of
from pallas_kernels.hopper.matmul.decode_fp8 import FP8_DECODERS, Fp8Decoder
from pallas_kernels.hopper.matmul.loops.packed import Chunk, PackedLoop
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK

_SCANNED = 8  # Groups whose scales a warp loads at once.


class PackedFp8Loop(PackedLoop):
    def _products(self, first_step: jax.Array, tile: Tile, chunks: list[Chunk]) -> list[jax.Array]:
        coding, largest = self.operands.coding, functools.partial(self._largest, tile)
        in_lanes = self._row_scales(tile)
        decoders = [
            FP8_DECODERS[coding.kind](coding, self._from_matrix(largest, c)) for c in chunks
        ]
        sources = [
            functools.partial(self._operands, *each) for each in zip(chunks, decoders, strict=True)
        ]
        totals = self._sum(first_step, tile, chunks, sources)
        if coding.group:
            totals = [t * along(d.unit, t.shape, 0) for t, d in zip(totals, decoders, strict=True)]
        row_scales = ptx.from_lanes(in_lanes, self.tactic.tile_rows)
        return [total * along(row_scales, total.shape, 1) for total in totals]

    def _operands(
        self, chunk: Chunk, decoder: Fp8Decoder, stage: jax.Array, depth: int
    ) -> Iterator[list[jax.Array]]:
        yield from decoder.operands(*self._read(chunk, stage, depth, ptx.load_words_in_order))

    @staticmethod
    def _turns(parts: int, chunks: int) -> list[tuple[int, int]]:
        """A chunk is read only at its first turn: a tall tile has no registers for two at once."""
        return [(part, j) for j in range(chunks) for part in range(parts)]

    def _start(self, total: jax.Array, weights: Any, stage: jax.Array, part: int) -> jax.Array:
        block, first = divmod(part * CHUNK, FP8_BLOCK)
        return ptx.wgmma_from_quads(total, weights, self.x_smem.at[stage, block], first)

    def _largest(self, tile: Tile, weights: Quantized, column: jax.Array) -> jax.Array:
        """The bits of each column's largest scale. The producer fills the ring meanwhile."""
        scales_gmem = weights.scales.at[tile.expert]
        groups, columns = scales_gmem.shape
        # A chunk past the edge is never stored; it must only not read out of bounds.
        across = pl.ds(jnp.minimum(tile.column + column, columns - CHUNK), CHUNK)
        whole = groups - groups % _SCANNED
        found = [_magnitudes(scales_gmem.at[i, across], PER_ROW) for i in range(whole, groups)]
        if whole:
            pieces = (scales_gmem.at[pl.ds(i, _SCANNED), across] for i in range(0, whole, _SCANNED))
            layout = plgpu.Layout.WGMMA_TRANSPOSED
            turned = (_magnitudes(piece.transpose((1, 0)), layout) for piece in pieces)
            largest = functools.reduce(jnp.maximum, turned)
            found.append(plgpu.layout_cast(largest, plgpu.Layout.WGMMA).max(1))
        return functools.reduce(jnp.maximum, found)

    def _row_scales(self, tile: Tile) -> jax.Array:
        """Shared out among a warp's lanes, they can wait in few registers until the sum is done."""
        size = round_up(self.tactic.tile_rows, WARP)
        offsets = plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=PER_LANE)
        rows = self.source_rows(tile, offsets, PER_LANE)
        return ptx.take(self.operands.x_scales, rows, jnp.int32(0), layout=PER_LANE)


def _magnitudes(scales_gmem: Ref, layout: Layout) -> jax.Array:
    """Their bits, which are in the same order."""
    scales = plgpu.load(scales_gmem, layout=layout, optimized=False)
    if scales.dtype == jnp.float32:
        return bits_of(scales) & 0x7FFFFFFF
    return lax.bitcast_convert_type(scales, jnp.uint8).astype(jnp.int32)
