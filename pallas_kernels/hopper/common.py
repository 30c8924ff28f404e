"""Names and small helpers that all the kernels use."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Layout = Any

WARP, WARPGROUP = 32, 128  # The latter is how many CUDA threads one Pallas thread has.
NOWHERE = -1  # An index that `ptx.take` reads as zero and `ptx.put` skips.
SWIZZLE_BYTES = 128  # The widest row that shared memory swizzles.


def _swizzled_tiles(rows: int, width: int, item_bytes: int) -> tuple[Any, ...]:
    return plgpu.TilingTransform((rows, width)), plgpu.SwizzleTransform(width * item_bytes)  # type: ignore[abstract]


def row_tiling(dtype: DTypeLike, width: int | None = None) -> tuple[Any, ...]:
    """The shared-memory layout of rows that wgmma or TMA reads; by default, of 128 bytes each."""
    item_bytes = jnp.dtype(dtype).itemsize
    return _swizzled_tiles(8, width or SWIZZLE_BYTES // item_bytes, item_bytes)


# Shared-memory layouts for 16-bit wgmma operands.
ROW_TILING, SQUARE_TILING = row_tiling(jnp.bfloat16), _swizzled_tiles(64, 64, 2)
SWIZZLE_ONLY = SQUARE_TILING[1:]  # For a buffer whose last two axes are one such square.
PER_ROW = plgpu.Layout.WGMMA.reduce(1)  # Of a vector with an entry per row of an accumulator.
# Of a vector that each warp holds whole, dealt out to its lanes.
PER_LANE = plgpu.Layout.TILED(
    plgpu.Tiling(((WARP,), (1,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)


def divide_up(dividend: jax.Array, divisor: jax.Array | int) -> jax.Array:
    return lax.div(dividend + (divisor - 1), jnp.int32(divisor))


def strided(size: int, vector: int = 1) -> Layout:
    """Deals `size` elements out to a warpgroup's threads, `vector` neighbours at a time."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=vector)


def row_pieces(threads: int, vector: int) -> Layout:
    """Deals each row of a matrix out to `threads` of one warp, `vector` neighbours at a time."""
    width = threads * vector
    if threads == 32:  # Mosaic wants no axis of length one in a tiling.
        tiling = plgpu.Tiling(((WARPGROUP // threads, width), (vector,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    tiling = plgpu.Tiling(((WARPGROUP // threads, width), (32 // threads, width), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def along(
    vector: jax.Array, shape: tuple[int, ...], axis: int, layout: Layout = plgpu.Layout.WGMMA
) -> jax.Array:
    """Broadcasts a vector that runs along `axis` of `shape`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def load_turned(smem: Any) -> jax.Array:
    """The transpose of a matrix with 64 columns, laid out as an accumulator is."""
    values = plgpu.load(smem.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(values, plgpu.Layout.WGMMA)


def iota(size: int, vector: int = 1) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=strided(size, vector))


def full(shape: tuple[int, ...], value: jax.Array | float, layout: Layout) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value), layout)


def bits_of(floats: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(floats, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
