"""From 4-bit codes to e4m3, four at a time, with their group's scale folded in.

A block's words come as `ptx.load_words_in_order` reads them. One slot makes 16 inputs. Weights are
counted in a power of two for each column, its unit, which follows from its largest scale.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.contract import MX_SCALE_SPAN, TOP_SCALE_EXPONENT, Coding
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import bits_of, from_bits
from pallas_kernels.hopper.matmul import decode

_E8M0_NAN = 255

type Quads = Callable[[jax.Array, int], jax.Array]  # From words and a slot, to e4m3 codes.


@dataclasses.dataclass(frozen=True)
class Fp8Decoder(abc.ABC):
    """For 64 columns."""

    coding: Coding
    largest: jax.Array  # The int32 bits of each column's largest scale.

    @property
    @abc.abstractmethod
    def unit(self) -> jax.Array: ...

    @abc.abstractmethod
    def for_group(self, *, scales: jax.Array) -> Quads: ...

    def operands(
        self, words: list[jax.Array], groups: list[dict[str, jax.Array]]
    ) -> Iterator[list[jax.Array]]:
        """Decodes a step, and yields the slots of each block."""
        block_depth, group = self.coding.block_depth, self.coding.group
        decoder_of = functools.cache(lambda i: self.for_group(**groups[i]))
        for i, block in enumerate(words):
            firsts = range(i * block_depth, (i + 1) * block_depth, decode.SLOT_DEPTH)
            decoders = (decoder_of(first // group if group else 0) for first in firsts)
            yield [decoder(block, slot) for slot, decoder in enumerate(decoders)]


class Int4(Fp8Decoder):
    @property
    def unit(self) -> jax.Array:
        return _unit_of(from_bits(self.largest), smallest=2.0**-126)

    def for_group(
        self, *, scales: jax.Array | None = None, zero_points: jax.Array | None = None
    ) -> Quads:
        steps = decode.DECODERS["int4"](zero_points=zero_points)
        factors = None if scales is None else scales * _inverse(self.unit)
        return lambda words, slot: _rounded(steps(words, slot), factors)


class Nvfp4(Fp8Decoder):
    @property
    def unit(self) -> jax.Array:
        # A subnormal e4m3 counts in steps of 2⁻⁹. Any other has its exponent, plus 7, above bit 2.
        subnormal = self.largest.astype(jnp.float32) * 2.0**-9
        normal = from_bits((self.largest << 20) + (127 - 7 << 23))
        return _unit_of(jnp.where(self.largest < 8, subnormal, normal), smallest=2.0**-12)

    def for_group(self, *, scales: jax.Array) -> Quads:
        weights = decode.DECODERS["nvfp4"](scales)
        powers = decode.as_pairs(_inverse(self.unit) * decode.shortfall(self.coding, jnp.bfloat16))
        return lambda words, slot: _rounded(ptx.multiply_pairs(weights(words, slot), powers))


class Mxfp4(Fp8Decoder):
    """A scale only shifts exponents, so a group's eight magnitudes make a table of bytes.

    Its unit is smaller than the others', which keeps all the entries clear of subnormal numbers.
    """

    @property
    def unit(self) -> jax.Array:
        return jnp.where(
            self.largest == _E8M0_NAN, jnp.nan, from_bits(self.largest << 23) * 2.0**-6
        )

    def for_group(self, *, scales: jax.Array) -> Quads:
        below = (self.largest - scales.astype(jnp.int32)).astype(jnp.uint32)
        # The codes of 64 × (0, 0.5, 1, 1.5) and 64 × (2, 3, 4, 6), and a binade of each.
        smaller, larger = [
            ptx.spread_over_quads(
                jnp.where(below <= MX_SCALE_SPAN, jnp.uint32(top) - below * binade, jnp.uint32(0))
            )
            for top, binade in ((0x6C686000, 0x08080800), (0x7C787470, 0x08080808))
        ]

        # The compiler shares what two slots have in common.
        def look_up(words: jax.Array, slot: int) -> jax.Array:
            first, second = ptx.even_and_odd(words)
            low, high = (ptx.pick_bytes(first, second, each) for each in (0x6420, 0x7531))
            # Each byte gets the magnitudes of both slots of this group, as its two nibbles.
            if slot < 2:
                nibbles = _bits(low >> 3, 0x07) | _bits(low >> 2, 0x30) | _bits(high << 6, 0x40)
            else:
                nibbles = _bits(low, 0x07) | _bits(high << 2, 0x30) | _bits(high << 1, 0x40)
            front, back = (ptx.pick_bytes(smaller, larger, n) for n in (nibbles, nibbles >> 16))
            magnitudes = ptx.pick_bytes(front, back, 0x6420 if slot in (1, 2) else 0x7531)
            return magnitudes | _bits(high << (0, 3, 6, 1)[slot], 0x80)

        return look_up


FP8_DECODERS: dict[str, type[Fp8Decoder]] = {"int4": Int4, "mxfp4": Mxfp4, "nvfp4": Nvfp4}


def _bits(quads: jax.Array, of_each_byte: int) -> jax.Array:
    return quads & jnp.uint32(of_each_byte * 0x01010101)


def _unit_of(largest: jax.Array, smallest: float) -> jax.Array:
    binade = from_bits(bits_of(largest) & 0x7F800000)
    return jnp.maximum(binade * 2.0**-TOP_SCALE_EXPONENT, smallest)


def _inverse(power_of_two: jax.Array) -> jax.Array:
    """By its bits, since the kernels' division is not exact."""
    return from_bits(0x7F000000 - bits_of(power_of_two))


def _rounded(pairs: jax.Array, factors: jax.Array | None = None) -> jax.Array:
    """The e4m3 codes of exact bfloat16 `pairs`, times a float32 for each column."""
    halves = [pairs << 16, pairs & jnp.uint32(0xFFFF0000)]
    if factors is not None:
        scaled = (from_bits(each) * decode.spread(factors) for each in halves)
        halves = [lax.bitcast_convert_type(each, jnp.uint32) for each in scaled]
    (first, third), (second, fourth) = map(ptx.even_and_odd, halves)
    return ptx.round_to_quads(first, second, third, fourth)
