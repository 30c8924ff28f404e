"""Rounding to small floats, in float32 arithmetic.

XLA may drop a cast to a narrow type that is followed by a cast back. It cannot drop this.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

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
_E2M1_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


def encode_e2m1(x: jax.Array) -> jax.Array:
    magnitude = jnp.abs(E2M1.round(x))
    index = sum((magnitude >= value).astype(jnp.uint8) for value in _E2M1_MAGNITUDES[1:])
    return index + 8 * jnp.signbit(x).astype(jnp.uint8)


def decode_e2m1(codes: jax.Array) -> jax.Array:
    magnitude = jnp.array(_E2M1_MAGNITUDES, jnp.float32)[codes & 7]
    return jnp.where(codes >= 8, -magnitude, magnitude)


def scale_for(largest: jax.Array, largest_code: float) -> jax.Array:
    """A scale that takes `largest` to `largest_code`, and is never zero."""
    return jnp.maximum(largest / largest_code, jnp.finfo(jnp.float32).tiny)


def activation_codes(x: jax.Array, scales: jax.Array) -> jax.Array:
    """The e4m3 values of `x / scales`, in float32.

    16-bit values often fall exactly between two codes. The quotient's last five bits are rounded
    off first, so that those stay ties however a device divides.
    """
    quotients = lax.reduce_precision(x / scales, 8, _FLOAT32_MANTISSA_BITS - 5)
    return E4M3.round(quotients)
