"""Rounding to small floats, in float32 arithmetic, with a scale for each block of a matrix.

XLA may drop a cast to a narrow type that is followed by a cast back. It cannot drop this.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.contract import FP8_BLOCK, MX_BLOCK, Rounding

_FLOAT32_BIAS, _FLOAT32_MANTISSA_BITS = 127, 23
E8M0_BIAS, E8M0_NAN = 127, 255


def exponent(x: jax.Array) -> jax.Array:
    """⌊log₂|x|⌋, or -127 for zero."""
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    return (bits >> _FLOAT32_MANTISSA_BITS) - _FLOAT32_BIAS


def power_of_two(power: jax.Array) -> jax.Array:
    """Exact from -126 to 127; -127 gives zero."""
    bits = (power.astype(jnp.int32) + _FLOAT32_BIAS) << _FLOAT32_MANTISSA_BITS
    return lax.bitcast_convert_type(bits, jnp.float32)


class SmallFloat(NamedTuple):
    mantissa_bits: int
    min_exponent: int  # Of a normal number.
    max_exponent: int
    largest: float

    def round(self, x: jax.Array) -> jax.Array:
        """To the nearest value, ties to even. Too large a value saturates."""
        x = jnp.clip(x, -self.largest, self.largest)
        step = jnp.clip(exponent(x), self.min_exponent, self.max_exponent) - self.mantissa_bits
        return jnp.round(x * power_of_two(-step)) * power_of_two(step)

    def shared_exponent(self, largest: jax.Array) -> jax.Array:
        """The OCP MX rule: a block's largest magnitude lands in this type's top binade."""
        return jnp.maximum(exponent(largest) - self.max_exponent, -E8M0_BIAS)


E4M3 = SmallFloat(mantissa_bits=3, min_exponent=-6, max_exponent=8, largest=448.0)
E2M1 = SmallFloat(mantissa_bits=1, min_exponent=0, max_exponent=2, largest=6.0)
E2M1_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


def encode_e2m1(x: jax.Array) -> jax.Array:
    magnitude = jnp.abs(E2M1.round(x))
    index = sum((magnitude >= value).astype(jnp.uint8) for value in E2M1_MAGNITUDES[1:])
    return index + 8 * jnp.signbit(x).astype(jnp.uint8)


def decode_e2m1(codes: jax.Array) -> jax.Array:
    magnitude = jnp.array(E2M1_MAGNITUDES, jnp.float32)[codes & 7]
    return jnp.where(codes >= 8, -magnitude, magnitude)


def scale_for(largest: jax.Array, largest_code: float) -> jax.Array:
    """A scale that takes `largest` to `largest_code`, and is never zero."""
    return jnp.maximum(largest / largest_code, jnp.finfo(jnp.float32).tiny)


def e4m3_scales(largest: jax.Array, powers_of_two: bool) -> jax.Array:
    """Scales that take `largest` to e4m3's largest value, or are the next powers of two up."""
    if not powers_of_two:
        return scale_for(largest, E4M3.largest)
    # Not by dividing, whose error could carry an exact fit over into the next power.
    least = power_of_two(jnp.maximum(exponent(largest) - E4M3.max_exponent, 1 - _FLOAT32_BIAS))
    scales = jnp.where(largest > least * E4M3.largest, 2 * least, least)
    return jnp.where(jnp.isfinite(largest), scales, largest)


def activation_codes(x: jax.Array, scales: jax.Array) -> jax.Array:
    """The e4m3 values of `x / scales`, in float32.

    16-bit values often fall exactly between two codes. The quotient's last five bits are rounded
    off first, so that those stay ties however a device divides.
    """
    quotients = lax.reduce_precision(x / scales, 8, _FLOAT32_MANTISSA_BITS - 5)
    return E4M3.round(quotients)


type Block = tuple[int | None, int | None]  # None spans the whole axis; a last block may be short.


def block_max(matrix: jax.Array, block: Block) -> jax.Array:
    """The largest value in each block, or zero if that is larger."""
    height, width = _sizes(block, matrix.shape)
    rows, columns = matrix.shape
    padded = jnp.pad(matrix, ((0, -rows % height), (0, -columns % width)))
    blocks = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width)
    return blocks.max((1, 3), initial=0)


def spread(per_block: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """Repeats each block's value over the block."""
    height, width = _sizes(block, shape)
    return per_block.repeat(height, 0).repeat(width, 1)[: shape[0], : shape[1]]


def _sizes(block: Block, shape: tuple[int, ...]) -> tuple[int, int]:
    return block[0] or shape[0], block[1] or shape[1]


@dataclasses.dataclass(frozen=True)
class RowRounding:
    """Rounds float32 rows [T, K] to e4m3, with a scale for each `width` values or for all."""

    rule: Rounding

    @property
    def width(self) -> int | None:
        return {"row": None, "block": FP8_BLOCK, "block_up": FP8_BLOCK, "mx": MX_BLOCK}[self.rule]

    def encode(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The codes' values, and the scales."""
        block = 1, self.width
        largest = block_max(jnp.abs(x), block)
        if self.rule == "mx":
            exponents = E4M3.shared_exponent(largest)
            codes = E4M3.round(x * spread(power_of_two(-exponents), block, x.shape))
            return codes, power_of_two(exponents)
        scales = e4m3_scales(largest, powers_of_two=self.rule == "block_up")
        return activation_codes(x, spread(scales, block, x.shape)), scales

    def decode(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        return codes * spread(scales, (1, self.width), codes.shape)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.decode(*self.encode(x))
