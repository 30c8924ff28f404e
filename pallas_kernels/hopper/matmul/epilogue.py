"""From accumulators to the activation's arguments: scales, adapters and biases."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import RANK_STEP, Operands, Ref, Transposed
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import along
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic


def chunks_of(arrays: list[jax.Array], axis: int) -> list[jax.Array]:
    """Cuts accumulators into the pieces that an epilogue takes."""
    return [
        array[:, start : start + CHUNK] if axis else array[start : start + CHUNK]
        for array in arrays
        for start in range(0, array.shape[axis], CHUNK)
    ]


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """One consumer's epilogue. It works in chunks of 64 columns, to spare registers."""

    operands: Operands
    tactic: HopperTactic
    consumer: jax.Array

    def chunks(
        self, tile: Tile, products: list[jax.Array]
    ) -> Iterator[tuple[Tile, list[jax.Array]]]:
        """From a main loop's result: each chunk's place, and the activation's arguments there."""
        share, count = self.share_of(tile), self.tactic.consumer_columns // CHUNK
        places = [share._replace(column=share.column + i * CHUNK) for i in range(count)]
        scaled: Iterable[list[jax.Array]] = (
            self._scale_columns(chunk, products[i::count]) for i, chunk in enumerate(places)
        )
        if any(self.operands.adapters):
            scaled = self.add_adapters(share, list(scaled))
        for chunk, values in zip(places, scaled, strict=True):
            yield chunk, self._add_biases(chunk, self.scale_rows(chunk, values))

    def add_adapters(self, share: Tile, chunks: list[list[jax.Array]]) -> list[list[jax.Array]]:
        """To each matrix's product in each chunk: all at once, so that their loads overlap."""
        adapters = {j: each for j, each in enumerate(self.operands.adapters) if each}
        share = ptx.not_before_here(share)  # Or addresses would be kept through the main loop.
        rows = pl.ds(share.row, self.tactic.consumer_rows)

        def add(step: jax.Array, chunks: list[list[jax.Array]]) -> list[list[jax.Array]]:
            for (i, values), (j, adapter) in itertools.product(enumerate(chunks), adapters.items()):
                # A chunk past the edge is never used; it must only not read out of bounds.
                column = jnp.minimum(share.column + i * CHUNK, adapter.matrices.shape[1] - CHUNK)
                depth = step * RANK_STEP
                sides = (
                    adapter.rows.at[rows, pl.ds(adapter.first + depth, RANK_STEP)],
                    adapter.matrices.at[
                        share.expert, pl.ds(column, CHUNK), pl.ds(depth, RANK_STEP)
                    ],
                )
                values[j] = ptx.add_thin_product(
                    values[j], *sides[:: -1 if self.tactic.swap else 1]
                )
            return chunks

        (rank,) = {adapter.matrices.shape[2] for adapter in adapters.values()}
        return lax.fori_loop(0, rank // RANK_STEP, add, chunks, unroll=rank <= 2 * RANK_STEP)

    def share_of(self, tile: Tile) -> Tile:
        """The part of `tile` that this consumer computes."""
        if self.tactic.shares_columns:
            return tile._replace(column=tile.column + self.consumer * self.tactic.consumer_columns)
        return tile.skip(self.consumer * self.tactic.consumer_rows)

    def scale_rows(self, chunk: Tile, values: list[jax.Array]) -> list[jax.Array]:
        if (scales_gmem := self.operands.row_scales) is None:
            return values
        rows = pl.ds(chunk.row, self.tactic.consumer_rows)
        scales = _load_along(scales_gmem.at[rows], values[0].shape, int(self.tactic.swap))
        return [value * scales for value in values]

    def _scale_columns(self, chunk: Tile, values: list[jax.Array]) -> list[jax.Array]:
        # A transposed matrix's own columns are summed over, so decoding has scaled them.
        if not self.operands.coding.per_column or isinstance(self.operands.weights[0], Transposed):
            return values
        return [
            value * self._per_column(chunk, weights.scales, value.shape, 0)
            for value, weights in zip(values, self.operands.weights, strict=True)
        ]

    def _add_biases(self, chunk: Tile, values: list[jax.Array]) -> list[jax.Array]:
        for i, bias_gmem in enumerate(self.operands.biases):
            if bias_gmem is not None:
                values[i] += self._per_column(chunk, bias_gmem, values[i].shape)
        return values

    def _per_column(self, chunk: Tile, gmem: Ref, shape: tuple[int, ...], *at: int) -> jax.Array:
        """This chunk's part of `gmem[expert, *at]`."""
        # A chunk past the edge is never used; it must only not read out of bounds.
        columns = pl.ds(jnp.minimum(chunk.column, gmem.shape[-1] - CHUNK), CHUNK)
        return _load_along(gmem.at[chunk.expert, *at, columns], shape, int(not self.tactic.swap))


def _load_along(vector_gmem: Ref, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Loads a vector as float32, broadcast to an accumulator's `shape` along `axis`."""
    vector = plgpu.load(vector_gmem, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return along(vector.astype(jnp.float32), shape, axis)
