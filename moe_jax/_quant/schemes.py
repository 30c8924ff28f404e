"""The arithmetic of each weight format, on one float32 matrix [K, N]. `SCHEMES` lists them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moe_jax._quant.packing import E2M1_PACKING, FP8_PACKING, INT4_PACKING, INT8_PACKING, Packing
from moe_jax._quant.rounding import (
    E2M1,
    E4M3,
    E8M0_BIAS,
    E8M0_NAN,
    Block,
    RowRounding,
    block_max,
    decode_e2m1,
    e4m3_scales,
    encode_e2m1,
    exponent,
    power_of_two,
    scale_for,
    spread,
)
from pallas_kernels.contract import MX_SCALE_SPAN, TOP_SCALE_EXPONENT, Coding


class Parts(NamedTuple):
    """A matrix's arrays, with the codes still unpacked: [K, N]."""

    codes: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None = None
    global_scale: jax.Array | None = None


def _encode_fp8(
    w: jax.Array, block: Block, powers_of_two: bool = False, factor: Any = None
) -> Parts:
    scales = e4m3_scales(block_max(jnp.abs(w), block), powers_of_two)
    scales = scales if factor is None else jnp.full_like(scales, factor)
    return Parts(E4M3.round(w / spread(scales, block, w.shape)).astype(jnp.float8_e4m3fn), scales)


def _decode_fp8(parts: Parts, block: Block) -> jax.Array:
    return parts.codes.astype(jnp.float32) * spread(parts.scales, block, parts.codes.shape)


@dataclasses.dataclass(frozen=True)
class Integers:
    """Unsigned codes. Without zero points, the middle code stands for zero."""

    bits: int

    def encode(self, w: jax.Array, block: Block) -> Parts:
        middle = 2 ** (self.bits - 1)
        scales = scale_for(block_max(jnp.abs(w), block), middle - 1)
        return Parts(self._codes(w / spread(scales, block, w.shape), middle), scales)

    def encode_with_zero_points(self, w: jax.Array, block: Block) -> Parts:
        above, below = block_max(w, block), block_max(-w, block)
        # Halved, because the whole range can overflow float32.
        scales = scale_for(above / 2 + below / 2, (2**self.bits - 1) / 2)
        zero_points = self._codes(below / scales, 0)
        steps = w / spread(scales, block, w.shape)
        return Parts(self._codes(steps, spread(zero_points, block, w.shape)), scales, zero_points)

    def decode(self, parts: Parts, block: Block) -> jax.Array:
        shape, zero_points = parts.codes.shape, parts.zero_points
        zero = 2 ** (self.bits - 1) if zero_points is None else spread(zero_points, block, shape)
        return (parts.codes.astype(jnp.float32) - zero) * spread(parts.scales, block, shape)

    def reach(self, scales: jax.Array, has_zero_points: bool) -> jax.Array:
        most_steps = 2**self.bits - 1 if has_zero_points else 2 ** (self.bits - 1)
        return jnp.abs(scales).max() * most_steps

    def _codes(self, steps: jax.Array, zero: jax.Array | int) -> jax.Array:
        return jnp.clip(jnp.round(steps) + zero, 0, 2**self.bits - 1).astype(jnp.uint8)


def _encode_mxfp4(w: jax.Array, block: Block) -> Parts:
    largest = block_max(jnp.abs(w), block)
    exponents = E2M1.shared_exponent(largest)
    codes = encode_e2m1(w * spread(power_of_two(-exponents), block, w.shape))
    # e2m1 has no NaN, so the scale must say that a block was not finite.
    scales = jnp.where(jnp.isfinite(largest), exponents + E8M0_BIAS, E8M0_NAN)
    return Parts(codes, scales.astype(jnp.uint8))


def _decode_scales(scales: jax.Array) -> jax.Array:
    """Plain bytes are e8m0."""
    if scales.dtype == jnp.uint8:
        return power_of_two(scales.astype(jnp.int32) - E8M0_BIAS)
    return scales.astype(jnp.float32)


def _decode_mxfp4(parts: Parts, block: Block) -> jax.Array:
    return decode_e2m1(parts.codes) * spread(_decode_scales(parts.scales), block, parts.codes.shape)


def _encode_nvfp4(w: jax.Array, block: Block, factor: Any = None) -> Parts:
    largest = block_max(jnp.abs(w), block)
    global_scale = scale_for(largest.max(), E2M1.largest * E4M3.largest)
    global_scale = global_scale if factor is None else factor
    scales = E4M3.round(largest / E2M1.largest / global_scale)
    steps = spread(scales * global_scale, block, w.shape)
    codes = encode_e2m1(jnp.where(steps > 0, w / steps, 0))
    return Parts(codes, scales.astype(jnp.float8_e4m3fn), global_scale=global_scale)


def _decode_nvfp4(parts: Parts, block: Block) -> jax.Array:
    assert parts.global_scale is not None
    scales = spread(parts.scales.astype(jnp.float32), block, parts.codes.shape)
    # The first product is exact. The barrier keeps XLA from doing the second one first.
    return jax.lax.optimization_barrier(decode_e2m1(parts.codes) * scales) * parts.global_scale


# Takes a matrix and a block. A format with one scale for the whole matrix takes that as `factor`.
type Encoder = Callable[..., Parts]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """All that is known about a format, but for its decoder in each back end that has kernels.

    Attributes:
      coding: Its codes as the kernels know them, and how many inputs share a scale by default.
      columns: How many outputs share a scale, or None for all.
      packing: The stored layout of the codes.
      encode: Rounds a matrix.
      decode: Gives the exact values of the result.
      round_rows: How activations are rounded, if they are.
      group_sizes: The choices of `WeightFormat.group_size`, if there are several.
      options: The options of `WeightFormat` that it takes, and the fields here that each changes.
      reach: Gives the largest weight that some scales allow, and is told if there are zero points.
        Only for formats whose group scales the kernels apply in 16 bits.
    """

    coding: Coding
    columns: int | None
    packing: Packing
    encode: Encoder
    decode: Callable[[Parts, Block], jax.Array]
    round_rows: RowRounding | None = None
    group_sizes: tuple[int | None, ...] = ()
    options: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    reach: Callable[[jax.Array, bool], jax.Array] | None = None

    @property
    def block(self) -> Block:
        """Of inputs and outputs that share a scale."""
        return self.coding.group, self.columns

    def multiplied(self, parts: Parts) -> jax.Array:
        """The values that the forward pass takes for the weights."""
        if not (self.coding.to_fp8 and self.coding.group):
            return self.decode(parts, self.block)
        # A group's scale must go into e4m3 with the code, since the sums span many groups.
        largest = jnp.abs(_decode_scales(parts.scales)).max(0, keepdims=True)
        powers = jnp.maximum(exponent(largest) - TOP_SCALE_EXPONENT, -126)
        values = self.decode(parts._replace(global_scale=jnp.float32(1)), self.block)
        if self.coding.kind == "mxfp4":  # So that every weight is exact, or zero with its group.
            is_lost = parts.scales.max(0) - parts.scales > MX_SCALE_SPAN
            values = jnp.where(spread(is_lost, self.block, values.shape), 0, values)
        rounded = E4M3.round(values * power_of_two(-powers)) * power_of_two(powers)
        return rounded if parts.global_scale is None else rounded * parts.global_scale


_FP8_ACTIVATIONS = {"activations": {"round_rows": RowRounding("row")}}


def _integers(bits: int, packing: Packing, group: int | None, **options: Any) -> Scheme:
    integers = Integers(bits)
    return Scheme(
        Coding(f"int{bits}", bits, group, group_bytes=5),
        columns=1,
        packing=packing,
        encode=integers.encode,
        decode=integers.decode,
        group_sizes=(32, 64, 128, None),
        options={"zero_point": {"encode": integers.encode_with_zero_points}, **options},
        reach=integers.reach,
    )


_FP8 = FP8_PACKING, _encode_fp8, _decode_fp8
_PER_CHANNEL = {"coding": Coding("fp8", 8, per_column=True), "columns": 1}
_POWERS_OF_TWO = {
    "encode": functools.partial(_encode_fp8, powers_of_two=True),
    "round_rows": RowRounding("block_up"),
}
_MXFP4 = Scheme(
    Coding("mxfp4", 4, group=32, group_bytes=1),
    columns=1,
    packing=E2M1_PACKING,
    encode=_encode_mxfp4,
    decode=_decode_mxfp4,
    reach=lambda scales, _: E2M1.largest * _decode_scales(scales.max()),
)

SCHEMES = {
    "fp8": Scheme(
        Coding("fp8", 8),
        None,
        *_FP8,
        RowRounding("row"),
        options={"input_scale": {}, "per_channel": _PER_CHANNEL},
    ),
    "fp8_block": Scheme(
        Coding("fp8", 8, group=128),
        128,
        *_FP8,
        RowRounding("block"),
        options={"power_of_two": _POWERS_OF_TWO},
    ),
    "int8": _integers(8, INT8_PACKING, group=None),
    "int4": _integers(4, INT4_PACKING, group=128, **_FP8_ACTIVATIONS),
    "mxfp4": dataclasses.replace(_MXFP4, options=_FP8_ACTIVATIONS),
    "nvfp4": Scheme(
        Coding("nvfp4", 4, group=16, group_bytes=1),
        columns=1,
        packing=E2M1_PACKING,
        encode=_encode_nvfp4,
        decode=_decode_nvfp4,
        options=_FP8_ACTIVATIONS,
    ),
    "mxfp4_fp8": dataclasses.replace(_MXFP4, round_rows=RowRounding("mx")),
}
