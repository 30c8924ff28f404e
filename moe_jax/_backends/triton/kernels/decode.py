"""From packed codes to weights. docs/quantization.md gives the layouts.

A column of a block is 8 words. Slot j of word 2t + h holds input 16j + 8h + 2t in its low half, and
the next input in its high half. Weights are made in float32, so the caller rounds each only once.
"""

import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import (
    as_bytes,
    binade,
    decode_e4m3,
    encode_e4m3,
    float_of,
)
from moe_jax._backends.triton.kernels.indices import both, in_matrix, is_below
from moe_jax._backends.triton.kernels.tile import Tile
from pallas_kernels.contract import FP8_BLOCK, MX_SCALE_SPAN, TOP_SCALE_EXPONENT, WORDS

DECODERS = "int8", "int4", "mxfp4", "nvfp4"  # The branches of `decode_step`.
_FP8_BLOCK, _WORDS = tl.constexpr(FP8_BLOCK), tl.constexpr(WORDS)
_UNIT_OF_TOP = tl.constexpr(2.0**-TOP_SCALE_EXPONENT)
_LEAST_MX_SCALE = tl.constexpr(2.0 ** (TOP_SCALE_EXPONENT - MX_SCALE_SPAN))  # In units.
_SCANNED = tl.constexpr(16)  # Groups whose scales are compared at a time.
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
    else:
        is_e2m1: tl.constexpr = static.kind == "mxfp4" or static.kind == "nvfp4"
        tl.static_assert(is_e2m1, "These codes have no decoder.")
        values *= 2.0**126
    if static.group > 0:
        values *= _scale_values(_per_weight(_scales(matrix, static), step, tile, static), static)
    return values


@triton.jit
def fp8_unit(matrix: tl.tuple, tile: Tile, static: tl.constexpr) -> tl.tensor:
    """For each column, the power of two that its weights are counted in, if they go into e4m3."""
    if static.to_fp8 and static.group > 0:
        count: tl.constexpr = (static.inputs + static.group - 1) // static.group
        largest = tl.zeros((_SCANNED, tile.columns.shape[0]), tl.float32)
        for first in range(0, count, _SCANNED):
            groups = first + tl.arange(0, _SCANNED)
            places = in_matrix(tile.expert * count + groups, tile.columns, static.columns)
            stored = tl.load(
                _scales(matrix, static) + places, both(groups < count, tile.is_column), 0
            )
            largest = tl.maximum(largest, binade(_scale_values(stored, static)))
        return tl.maximum(tl.max(largest, 0) * _UNIT_OF_TOP, 2.0**-126)
    else:
        return tl.full(tile.columns.shape, 1.0, tl.float32)


@triton.jit
def decode_to_fp8(
    matrix: tl.tuple, unit: tl.tensor, step: tl.tensor, tile: Tile, static: tl.constexpr
) -> tl.tensor:
    """e4m3 weights [depth, columns] in units of `unit`, as bytes if the card has no fp8."""
    # By its bits, a power of two has an exact inverse.
    inverse = float_of(0x7F000000 - unit.to(tl.int32, bitcast=True))
    values = decode_step(matrix, step, tile, static) * inverse[None, :]
    if static.kind == "mxfp4":
        scales = _scale_values(_per_weight(matrix[1], step, tile, static), static)
        values = tl.where(scales * inverse[None, :] < _LEAST_MX_SCALE, 0.0, values)
    return values.to(tl.float8e4nv) if static.has_fp8 else encode_e4m3(values, False)


@triton.jit
def decode_transposed(
    matrix: tl.tuple, first: tl.tensor, is_input: tl.tensor, tile: Tile, static: tl.constexpr
) -> tl.tensor:
    """float32 weights [depth, columns] with all their scales, from the codes of their transpose."""
    stored: tl.constexpr = static.stored
    inputs = first + tl.arange(0, static.depth)
    piece = Tile(tile.expert, tile.sources, tile.rows, tile.is_row, first, inputs, is_input)
    step = tile.first_column // static.tile_columns
    if static.kind == "fp8":
        values = tl.trans(load_fp8(matrix[0], step, piece, stored))
        values = (values if static.has_fp8 else decode_e4m3(values)).to(tl.float32)
        if not static.per_column:
            values *= load_fp8_scale(matrix[1], step, piece, stored)
    else:
        values = decode_step(matrix, step, piece, stored)
    return tl.trans(scale_sums(values, matrix, piece, stored))


@triton.jit
def load_fp8(codes: tl.tensor, step: tl.tensor, tile: Tile, static: tl.constexpr) -> tl.tensor:
    """[columns, depth], as bytes if the card has no fp8."""
    per_block: tl.constexpr = _FP8_BLOCK // static.depth
    codes = codes if static.has_fp8 else as_bytes(codes)
    pointers = codes + in_matrix(tile.columns, tl.arange(0, static.depth), _FP8_BLOCK)
    pointers += _fp8_block(step, tile, static) * static.columns * _FP8_BLOCK
    return tl.load(pointers + step % per_block * static.depth, tile.is_column[:, None], 0.0)


@triton.jit
def load_fp8_scale(
    scales: tl.tensor, step: tl.tensor, tile: Tile, static: tl.constexpr
) -> tl.tensor:
    """That of the whole matrix, or of the one block that this step lies in."""
    if static.group == 0:
        return tl.load(scales + tile.expert)
    else:
        across: tl.constexpr = (static.columns + static.group - 1) // static.group
        first = _fp8_block(step, tile, static) * across
        return tl.load(scales + first + tile.first_column // static.group)


@triton.jit
def _fp8_block(step: tl.tensor, tile: Tile, static: tl.constexpr) -> tl.tensor:
    blocks: tl.constexpr = (static.inputs + _FP8_BLOCK - 1) // _FP8_BLOCK
    return tile.expert * blocks + step // (_FP8_BLOCK // static.depth)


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
def _scales(matrix: tl.tuple, static: tl.constexpr) -> tl.tensor:
    return as_bytes(matrix[1]) if static.kind == "nvfp4" else matrix[1]


@triton.jit
def _scale_values(stored: tl.tensor, static: tl.constexpr) -> tl.tensor:
    if static.kind == "mxfp4":  # An e8m0 scale is a float32's exponent.
        return float_of(stored.to(tl.int32) << 23)
    elif static.kind == "nvfp4":
        return decode_e4m3(stored).to(tl.float32)
    else:
        return stored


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
