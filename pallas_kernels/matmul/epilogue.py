"""From accumulators to the output: scales, biases, the activation, and the store."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.common import NOWHERE, ROW_TILING, WARPGROUP, Ref, full, iota, strided
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.schedule import Tile
from pallas_kernels.matmul.tactic import CHUNK, Tactic

# Takes a float32 array per matrix, and works element by element.
type Activation = Callable[..., jax.Array]

# Each warp holds four rows of a chunk, and each thread 16 bytes of one.
_ROW_PIECES = plgpu.Layout.TILED(
    plgpu.Tiling(((16, CHUNK), (8, CHUNK), (4, CHUNK), (8,))),
    warp_dims=(-7, -5),
    lane_dims=(-3, -2),
    vector_dim=-1,
)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """One consumer's epilogue. It works in chunks of 64 columns, to spare registers."""

    operands: Operands
    tactic: Tactic
    activation: Activation | None
    consumer: jax.Array
    staging_smem: Ref  # [consumers, buffers, consumer_rows, 64]
    out_gmem: Ref

    @staticmethod
    def scratch(tactic: Tactic, dtype: Any) -> Any:
        shape = tactic.consumers, tactic.staging_buffers, tactic.consumer_rows, CHUNK
        return plgpu.SMEM(shape, dtype, transforms=ROW_TILING)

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

    def __call__(self, tile: Tile, products: list[jax.Array]) -> None:
        share = self._share_of(tile)
        for i in range(self.tactic.consumer_columns // CHUNK):
            part = slice(i * CHUNK, (i + 1) * CHUNK)
            values = [
                product[part] if self.tactic.swap else product[:, part] for product in products
            ]
            chunk = share._replace(column=share.column + i * CHUNK)
            staging_smem = self.staging_smem.at[self.consumer, i % self.tactic.staging_buffers]
            self._stage(self._activate(chunk, values), staging_smem)
            self._store(chunk, staging_smem)

    def _activate(self, chunk: Tile, values: list[jax.Array]) -> jax.Array:
        shape, row_axis = values[0].shape, int(self.tactic.swap)
        if (scales_gmem := self.operands.row_scales) is not None:
            rows = pl.ds(chunk.row, self.tactic.consumer_rows)
            scales = _load_along(scales_gmem.at[rows], shape, row_axis)
            values = [value * scales for value in values]
        # A chunk past the edge is never stored; it must only not read out of bounds.
        columns = pl.ds(jnp.minimum(chunk.column, self.out_gmem.shape[1] - CHUNK), CHUNK)
        for i, bias_gmem in enumerate(self.operands.biases):
            if bias_gmem is not None:
                values[i] += _load_along(bias_gmem.at[chunk.expert, columns], shape, 1 - row_axis)
        result = values[0] if self.activation is None else self.activation(*values)
        return result.astype(self.out_gmem.dtype)

    def _stage(self, result: jax.Array, staging_smem: Ref) -> None:
        # The store that last used this buffer must have read it.
        plgpu.wait_smem_to_gmem(self.tactic.staging_buffers - 1, wait_read_only=True)
        if self.tactic.swap:
            transposed = plgpu.layout_cast(result, plgpu.Layout.WGMMA_TRANSPOSED)
            staging_smem.transpose((1, 0))[...] = transposed
        else:
            staging_smem[...] = result
        plgpu.commit_smem()

    def _store(self, chunk: Tile, staging_smem: Ref) -> None:
        if (starts_gmem := self.operands.group_starts) is None:
            rows, columns = pl.ds(chunk.row, self.tactic.consumer_rows), pl.ds(chunk.column, CHUNK)
            # TMA drops a chunk that is past the edge.
            plgpu.copy_smem_to_gmem(staging_smem, self.out_gmem.at[rows, columns])
            return
        # Without padding, the rows after the live ones are the next expert's.
        shape, layout = staging_smem.shape, _ROW_PIECES
        row, column = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=layout) for i in (0, 1))
        first_row = starts_gmem[chunk.expert] + chunk.row_in_expert
        row = jnp.where(row < chunk.live_rows, first_row + row, NOWHERE)
        values = plgpu.load(staging_smem, layout=layout)
        ptx.put(self.out_gmem, row, chunk.column + column, values=values, layout=layout)


def _load_along(vector_gmem: Ref, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Loads a vector as float32, broadcast to an accumulator's `shape` along `axis`."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    vector = plgpu.load(vector_gmem, layout=layout, optimized=False).astype(jnp.float32)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), plgpu.Layout.WGMMA)


def zero_rows_from(first_row: jax.Array, out_gmem: Ref) -> None:
    """Zeroes the end of the output, with the rows shared among the blocks."""
    vector = 8
    width = WARPGROUP * vector
    layout = strided(width, vector)
    zeros = full((width,), jnp.zeros((), out_gmem.dtype), layout)

    @pl.loop(first_row + lax.axis_index("block"), out_gmem.shape[0], step=lax.axis_size("block"))
    def _(row: jax.Array) -> None:
        @pl.loop(0, out_gmem.shape[1], step=width)
        def _(column: jax.Array) -> None:
            ptx.put(out_gmem, row, column + iota(width, vector), values=zeros, layout=layout)
