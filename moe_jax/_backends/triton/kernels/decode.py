"""From packed codes to weights. docs/quantization.md gives the layouts.

A column of a block is 8 words. Slot j of word 2t + h holds input 16j + 8h + 2t in its low half, and
the next input in its high half. Weights are made in float32, so the caller rounds each only once.
"""

import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import as_bytes, decode_e4m3, float_of
from moe_jax._backends.triton.kernels.indices import both, in_matrix, is_below
from moe_jax._backends.triton.kernels.tile import Tile
from pallas_kernels.contract import WORDS

DECODERS = "int8", "int4", "mxfp4", "nvfp4"  # The branches of `decode_step`.
_WORDS = tl.constexpr(WORDS)
_PLUS_2_TO_23 = tl.constexpr(0x4B000000)  # The float32 whose last mantissa bit is worth 1.
# With its sign in bit 31 and its magnitude in bits 24 to 22, an e2m1 code is its value times 2⁻¹²⁶.
_E2M1_BITS = tl.constexpr(0x81C00000)
_SIGN = tl.constexpr(0x80000000)


@triton.jit
def decode_step(matrix: tl.tuple, step: tl.tensor, tile: Tile, static: tl.constexpr) -> tl.tensor:
    """float32 weights [depth, columns], but for the factors that `scale_sums` applies."""
    words = _load_words(matrix[0], step, tile, static)
    if static.bits == 8:
        slots = tl.join(_decode_slot(words, 0, static), _decode_slot(words, 1, static))
    else:
        even = tl.join(_decode_slot(words, 0, static), _decode_slot(words, 2, static))
        odd = tl.join(_decode_slot(words, 1, static), _decode_slot(words, 3, static))
        slots = tl.join(even, odd)
    # From [column, block, t, h, half, j] to [block, j, h, t, half, column].
    slots = slots.reshape(static.tile_columns, words.shape[1], 4, 2, 2, 16 // static.bits)
    values = slots.permute(1, 5, 3, 2, 4, 0).reshape(static.depth, static.tile_columns)

    if static.kind == "int8" or static.kind == "int4":
        if len(matrix) == 3:
            values -= 2.0**23 + _per_weight(matrix[2], step, tile, static).to(tl.float32)
        else:
            values -= 2.0**23 + 2 ** (static.bits - 1)
        return values if static.group == 0 else values * _per_weight(matrix[1], step, tile, static)
    elif static.kind == "mxfp4":  # An e8m0 scale is a float32's exponent.
        scales = float_of(_per_weight(matrix[1], step, tile, static).to(tl.int32) << 23)
        return values * 2.0**126 * scales
    else:
        tl.static_assert(static.kind == "nvfp4", "These codes have no decoder.")
        scales = decode_e4m3(_per_weight(as_bytes(matrix[1]), step, tile, static))
        return values * 2.0**126 * scales.to(tl.float32)


@triton.jit
def scale_sums(sums: tl.tensor, matrix: tl.tuple, tile: Tile, static: tl.constexpr) -> tl.tensor:
    """Applies the scales, still to come, that are the same for all inputs."""
    if static.kind == "nvfp4":
        sums *= tl.load(matrix[2] + tile.expert)
    elif static.per_column or (
        (static.kind == "int8" or static.kind == "int4") and static.group == 0
    ):
        scales = matrix[1] + tile.expert * static.columns + tile.columns
        sums *= tl.load(scales, tile.is_column, 0.0)[None, :]
    return sums


@triton.jit
def _load_words(codes: tl.tensor, step: tl.tensor, tile: Tile, static: tl.constexpr) -> tl.tensor:
    """[columns, blocks, words]."""
    block_depth: tl.constexpr = static.block_depth
    count: tl.constexpr = (static.inputs + block_depth - 1) // block_depth
    per_step: tl.constexpr = static.depth // block_depth
    blocks = tl.arange(0, per_step)
    offsets = tile.columns[:, None] + blocks[None, :] * static.columns
    pointers = codes + offsets[:, :, None] * _WORDS + tl.arange(0, _WORDS)[None, None, :]
    pointers += (tile.expert * count + step * per_step) * static.columns * _WORDS
    is_there = both(tile.is_column, is_below(step * per_step + blocks, count, per_step))
    return tl.load(pointers, is_there[:, :, None], 0)


@triton.jit
def _decode_slot(words: tl.tensor, slot: tl.constexpr, static: tl.constexpr) -> tl.tensor:
    """Both halves, along a new last axis. Integers come out 2²³ too large, e2m1 2¹²⁶ too small."""
    if static.kind == "int8" or static.kind == "int4":
        bits: tl.constexpr = static.bits
        low = (words >> (bits * slot)) & (2**bits - 1) | _PLUS_2_TO_23
        high = (words >> (bits * slot + 16)) & (2**bits - 1) | _PLUS_2_TO_23
    else:
        low, high = _e2m1(words << 16, slot), _e2m1(words, slot)
    return tl.join(float_of(low), float_of(high))


@triton.jit
def _e2m1(words: tl.tensor, slot: tl.constexpr) -> tl.tensor:
    """Moves the high half's code into place."""
    if slot < 3:
        return (words << (3 * slot)) & _E2M1_BITS
    else:  # The last slot has the bits that were left over.
        return ((words << 1) & _SIGN) | ((words >> 5) & 0x01000000) | ((words >> 4) & 0x00C00000)


@triton.jit
def _per_weight(array: tl.tensor, step: tl.tensor, tile: Tile, static: tl.constexpr) -> tl.tensor:
    """Spreads this step's part of [E, groups, N] over [depth, columns], or [1, columns]."""
    size: tl.constexpr = static.group if static.group > 0 else static.inputs + static.depth
    count: tl.constexpr = (static.inputs + size - 1) // size
    per_step: tl.constexpr = (static.depth + size - 1) // size
    groups = step * static.depth // size + tl.arange(0, per_step)
    pointers = array + in_matrix(tile.expert * count + groups, tile.columns, static.columns)
    values = tl.load(pointers, both(is_below(groups, count, per_step), tile.is_column), 0)
    if per_step > 1:
        values = values[:, None, :].broadcast_to(per_step, size, static.tile_columns)
        values = values.reshape(static.depth, static.tile_columns)
    return values
