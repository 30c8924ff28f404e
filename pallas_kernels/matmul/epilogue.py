"""From accumulators to results: scales, biases and the activation."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import Ref, along
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.tactic import CHUNK, Tactic

# Takes a float32 array per matrix, and works element by element.
type Activation = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """One consumer's epilogue. It works in chunks of 64 columns, to spare registers."""

    operands: Operands
    tactic: Tactic
    activation: Activation | None
    consumer: jax.Array

    def results(self, tile: Tile, products: list[jax.Array]) -> Iterator[tuple[Tile, jax.Array]]:
        """Turns what a main loop returned into each chunk's place and float32 values."""
        share, chunks = self._share_of(tile), self.tactic.consumer_columns // CHUNK
        for i in range(chunks):
            chunk = share._replace(column=share.column + i * CHUNK)
            yield chunk, self._activate(chunk, products[i::chunks])

    def _share_of(self, tile: Tile) -> Tile:
        """The part of `tile` that this consumer computes."""
        if self.tactic.swap:
            return tile._replace(column=tile.column + self.consumer * self.tactic.consumer_columns)
        skipped = self.consumer * CHUNK
        return tile._replace(
            row=tile.row + skipped,
            row_in_expert=tile.row_in_expert + skipped,
            live_rows=tile.live_rows - skipped,
        )

    def _activate(self, chunk: Tile, values: list[jax.Array]) -> jax.Array:
        shape, row_axis = values[0].shape, int(self.tactic.swap)
        if (scales_gmem := self.operands.row_scales) is not None:
            rows = pl.ds(chunk.row, self.tactic.consumer_rows)
            scales = _load_along(scales_gmem.at[rows], shape, row_axis)
            values = [value * scales for value in values]
        for i, bias_gmem in enumerate(self.operands.biases):
            if bias_gmem is not None:
                # A chunk past the edge is never used; it must only not read out of bounds.
                columns = pl.ds(jnp.minimum(chunk.column, bias_gmem.shape[1] - CHUNK), CHUNK)
                values[i] += _load_along(bias_gmem.at[chunk.expert, columns], shape, 1 - row_axis)
        return values[0] if self.activation is None else self.activation(*values)


def _load_along(vector_gmem: Ref, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Loads a vector as float32, broadcast to an accumulator's `shape` along `axis`."""
    vector = plgpu.load(vector_gmem, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return along(vector.astype(jnp.float32), shape, axis)
