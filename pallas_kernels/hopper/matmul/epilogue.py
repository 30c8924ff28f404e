"""From accumulators to the activation's arguments: row scales and biases."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Operands, Ref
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
        for i in range(count):
            chunk = share._replace(column=share.column + i * CHUNK)
            yield chunk, self._add_biases(chunk, self.scale_rows(chunk, products[i::count]))

    def share_of(self, tile: Tile) -> Tile:
        """The part of `tile` that this consumer computes."""
        if self.tactic.swap:
            return tile._replace(column=tile.column + self.consumer * self.tactic.consumer_columns)
        return tile.skip(self.consumer * CHUNK)

    def scale_rows(self, chunk: Tile, values: list[jax.Array]) -> list[jax.Array]:
        if (scales_gmem := self.operands.row_scales) is None:
            return values
        rows = pl.ds(chunk.row, self.tactic.consumer_rows)
        scales = _load_along(scales_gmem.at[rows], values[0].shape, int(self.tactic.swap))
        return [value * scales for value in values]

    def _add_biases(self, chunk: Tile, values: list[jax.Array]) -> list[jax.Array]:
        shape, column_axis = values[0].shape, int(not self.tactic.swap)
        for i, bias_gmem in enumerate(self.operands.biases):
            if bias_gmem is not None:
                # A chunk past the edge is never used; it must only not read out of bounds.
                columns = pl.ds(jnp.minimum(chunk.column, bias_gmem.shape[1] - CHUNK), CHUNK)
                values[i] += _load_along(bias_gmem.at[chunk.expert, columns], shape, column_axis)
        return values


def _load_along(vector_gmem: Ref, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Loads a vector as float32, broadcast to an accumulator's `shape` along `axis`."""
    vector = plgpu.load(vector_gmem, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return along(vector.astype(jnp.float32), shape, axis)
