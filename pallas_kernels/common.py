"""Names and small helpers that all the kernels use."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

# Pallas has no public type that covers references, their slices and barriers.
type Ref = Any
type Layout = Any

WARPGROUP = 128  # CUDA threads in one Pallas thread.
NOWHERE = -1  # An index that `ptx.take` reads as zero and `ptx.put` skips.


def _swizzled_tiles(rows: int) -> tuple[Any, ...]:
    return plgpu.TilingTransform((rows, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


# Shared-memory layouts for 16-bit wgmma operands.
ROW_TILING, SQUARE_TILING = _swizzled_tiles(8), _swizzled_tiles(64)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The facts about a card that tactics and grids depend on."""

    sms: int
    smem_bytes: int  # The most that one block may use.
    l2_bytes: int


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def strided(size: int, vector: int = 1) -> Layout:
    """Deals `size` elements out to a warpgroup's threads, `vector` neighbours at a time."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=vector)


def iota(size: int, vector: int = 1) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=strided(size, vector))


def full(shape: tuple[int, ...], value: jax.Array | float, layout: Layout) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value), layout)
