"""Rounding activations to fp8, inside a kernel. docs/quantization.md gives the rules."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import E4M3, MX_BLOCK, Rounding
from pallas_kernels.hopper.common import Layout, along, bits_of, from_bits

_LARGEST = 448.0


def largest_in_rows(pieces: Sequence[jax.Array]) -> jax.Array:
    """The largest magnitude in each row of float32 arrays that lie side by side."""
    return functools.reduce(jnp.maximum, map(jnp.abs, pieces)).max(1)


def fp8_scales(largest: jax.Array, rule: Rounding | None) -> jax.Array:
    if rule == "block_up":
        # 448 is 1.75 · 2⁸, so only a mantissa above 1.75 carries into the next power.
        powers = from_bits((bits_of(largest) + 0x1FFFFF) & 0x7F800000) * 2.0**-8
        scales = jnp.where(largest < 2.0**127, powers, largest)  # NaN stays NaN.
    else:
        scales = largest * (1 / _LARGEST)
    return jnp.maximum(scales, float(jnp.finfo(jnp.float32).tiny))


def fp8_codes(
    values: jax.Array, scales: jax.Array, layout: Layout, keeps_ties: bool = True
) -> jax.Array:
    quotients = values * along(1 / scales, values.shape, 0, layout)
    # 16-bit values often fall exactly between two codes. Dropping the quotient's last five bits
    # keeps its rounding errors from breaking those ties.
    return (from_bits((bits_of(quotients) + 16) & -32) if keeps_ties else quotients).astype(E4M3)


def round_mx(values: jax.Array, layout: Layout) -> jax.Array:
    """Rounds float32 rows, of one or two blocks of 32, to what their e4m3 codes stand for."""
    shape, magnitudes = values.shape, jnp.abs(values)
    if shape[1] == MX_BLOCK:
        largest = along(magnitudes.max(1), shape, 0, layout)
    else:
        is_first = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout) < MX_BLOCK
        halves = jnp.where(is_first, magnitudes, 0), jnp.where(is_first, 0, magnitudes)
        first, second = (along(half.max(1), shape, 0, layout) for half in halves)
        largest = jnp.where(is_first, first, second)
    # The largest lands in e4m3's top binade, which ends at 1.75. The lowest is 14 further down.
    top = _binade(largest)
    clipped = jnp.minimum(jnp.maximum(values, -1.75 * top), 1.75 * top)
    # Adding this leaves a value just three of float32's 23 mantissa bits.
    large = jnp.maximum(_binade(values), top * 2.0**-14) * (1.5 * 2.0**20)
    return (clipped + large) - large


def round_to_odd(values: jax.Array) -> jax.Array:
    """Cuts float32 to bfloat16's bits, such that `round_mx` still gives the same."""
    bits = bits_of(values)
    return from_bits((bits | ((bits & 0xFFFF) + 0xFFFF)) & -0x10000)


def _binade(values: jax.Array) -> jax.Array:
    """The power of two at or below each magnitude."""
    return from_bits(bits_of(values) & 0x7F800000)
