"""From packed codes to 16-bit weights, two at a time.

Arrays here are uint32 [64 columns, 8 words], and a word is a pair of bfloat16. A word of codes has
several slots, each with the codes of one pair. One slot of all the words makes 16 inputs, laid out
just as wgmma wants them.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.contract import WORDS, Coding
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import along
from pallas_kernels.hopper.matmul.tactic import CHUNK

SLOT_DEPTH = 2 * WORDS
_MANTISSA_BITS, _EXPONENT_BIAS = 7, 127  # Of bfloat16.
_PLUS_128 = 0x4300  # The bfloat16 128, whose last mantissa bit is worth 1.

# Put in a bfloat16's sign and bits 8 to 6, an e2m1 code is its value times 2⁻¹²⁶. The block's scale
# makes up for all of that but 2³², which leaves room for scales up to 2³³.
_E2M1_BITS = 0x81C0
_E2M1_SHORTFALL, _E2M1_BOOST = 32, 126 - 32

type Decoder = Callable[[jax.Array, int], jax.Array]  # From words and a slot, to pairs of weights.


def shortfall(coding: Coding, dtype: DTypeLike) -> float:
    """How many times too small the decoded weights are. float16 has no range to spare for that."""
    falls_short = coding.kind in ("mxfp4", "nvfp4") and dtype == jnp.bfloat16
    return 2.0**_E2M1_SHORTFALL if falls_short else 1.0


def operands(
    coding: Coding,
    dtype: DTypeLike,
    words: list[jax.Array],
    groups: list[dict[str, jax.Array]],
    factors: jax.Array | None = None,
) -> Iterator[jax.Array]:
    """Decodes a step, and yields it in squares [64 columns, 64 inputs].

    `words` has each block's codes, and `groups` each group's `scales` and `zero_points`. `factors`
    are a further scale for each column.
    """
    depth = len(words) * coding.block_depth
    decoder_of = functools.cache(lambda i: _scaled(DECODERS[coding.kind](**groups[i]), factors))

    def pairs_at(first: int) -> jax.Array:
        block, in_block = divmod(first, coding.block_depth)
        decoder = decoder_of(first // (coding.group or depth))
        pairs = decoder(words[block], in_block // SLOT_DEPTH)
        if dtype == jnp.bfloat16:
            return pairs
        return ptx.pairs_to_float16(pairs, shortfall(coding, jnp.bfloat16))

    for start in range(0, depth, CHUNK):
        yield ptx.from_slots([*map(pairs_at, range(start, start + CHUNK, SLOT_DEPTH))], dtype)


def _twice(half: int) -> jax.Array:
    return jnp.uint32(half * 0x10001)


def _power_of_two(power: int) -> jax.Array:
    return _twice((power + _EXPONENT_BIAS) << _MANTISSA_BITS)


def spread(per_column: jax.Array) -> jax.Array:
    return along(per_column, (CHUNK, WORDS), 0)


def as_pairs(per_column: jax.Array) -> jax.Array:
    """Cuts float32 to bfloat16, for both halves of each word."""
    return spread((lax.bitcast_convert_type(per_column, jnp.uint32) >> 16) * _twice(1))


def _e2m1(words: jax.Array, slot: int) -> jax.Array:
    if slot < 3:
        return (words << 3 * slot) & _twice(_E2M1_BITS)
    # The last slot has the bits that were left over.
    sign, high, low = (words << 1) & _twice(0x8000), words >> 5, words >> 4
    return sign | (high & _twice(0x0100)) | (low & _twice(0x00C0))


def _scaled_e2m1(boosted_scales: jax.Array) -> Decoder:
    factors = spread(boosted_scales)
    return lambda words, slot: ptx.multiply_pairs(_e2m1(words, slot), factors)


def _mxfp4(scales: jax.Array) -> Decoder:
    # An e8m0 scale is a bfloat16's exponent. One that is too large becomes infinity.
    boosted = (scales.astype(jnp.uint32) + _E2M1_BOOST) * _twice(1 << _MANTISSA_BITS)
    return _scaled_e2m1(jnp.minimum(boosted, _power_of_two(128)))


def _nvfp4(scales: jax.Array) -> Decoder:
    # Lined up with a bfloat16's mantissa, a positive e4m3 is its value times 2⁻¹²⁰.
    tiny = lax.bitcast_convert_type(scales, jnp.uint8).astype(jnp.uint32) * _twice(1 << 4)
    exact = ptx.multiply_pairs(tiny, _power_of_two(120))
    return _scaled_e2m1(ptx.multiply_pairs(exact, _power_of_two(_E2M1_BOOST)))


def _less_128(words: jax.Array, slot: int) -> jax.Array:
    # Only seven bits fit in the mantissa. The eighth chooses between taking off 128 and 256.
    codes = words >> 8 * slot
    low_bits = ptx.mask_and_flip(codes, 0x007F, _PLUS_128)
    return ptx.subtract_pairs(low_bits, ptx.mask_and_flip(codes, 0x0080, _PLUS_128 | 0x0080))


def _int8(scales: jax.Array | None = None, zero_points: jax.Array | None = None) -> Decoder:
    if zero_points is None:
        return _scaled(_less_128, scales)
    zeros = spread(_less_128(zero_points.astype(jnp.uint32) * _twice(1), 0))
    return _scaled(lambda words, slot: ptx.subtract_pairs(_less_128(words, slot), zeros), scales)


def _int4(scales: jax.Array | None = None, zero_points: jax.Array | None = None) -> Decoder:
    zeros = _twice(_PLUS_128 + 8)
    if zero_points is not None:
        zeros = spread((zero_points.astype(jnp.uint32) + _PLUS_128) * _twice(1))

    def steps(words: jax.Array, slot: int) -> jax.Array:
        return ptx.subtract_pairs(ptx.mask_and_flip(words >> 4 * slot, 0x000F, _PLUS_128), zeros)

    return _scaled(steps, scales)


def _scaled(steps: Decoder, scales: jax.Array | None) -> Decoder:
    """What `steps` gives must be exact."""
    if scales is None:
        return steps
    # As two bfloat16, a scale keeps enough bits for each weight to be rounded only once.
    bits = lax.bitcast_convert_type(scales, jnp.uint32)
    rest = scales - lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)
    high, low = as_pairs(scales), as_pairs(rest)

    def decode(words: jax.Array, slot: int) -> jax.Array:
        exact = steps(words, slot)
        return ptx.multiply_add_pairs(exact, high, ptx.multiply_pairs(exact, low))

    return decode


DECODERS: dict[str, Callable[..., Decoder]] = {
    "int8": _int8,
    "int4": _int4,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}
