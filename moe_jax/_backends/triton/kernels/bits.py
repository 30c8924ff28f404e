"""Floats as bits: TF32's rounding, and e4m3 in integer arithmetic, which every card has."""

import triton
import triton.language as tl

MAGNITUDE = tl.constexpr(0x7FFFFFFF)
EXPONENT = tl.constexpr(0x7F800000)
_MANTISSA = tl.constexpr(0x007FFFFF)
E4M3_LARGEST = tl.constexpr(448.0)
_E4M3_NAN = tl.constexpr(0x7F)
_FLOAT16_NAN = tl.constexpr(0x7E00)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def binade(values: tl.tensor) -> tl.tensor:
    """The power of two at or below each magnitude."""
    return float_of(bits_of(values) & EXPONENT)


@triton.jit
def as_operand(values: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Makes `tl.dot` round float32 to the nearest TF32.

    Tensor cores cut off all but ten mantissa bits, which would shrink every product. So this adds
    half of the last place that they keep.
    """
    if values.dtype == tl.float32 and precision == "tf32":
        values = tl.fma(float_of(bits_of(values) & ~_MANTISSA), 2.0**-11, values)
    return values


@triton.jit
def add_product(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, precision: tl.constexpr
) -> tl.tensor:
    """fp8 products leave the tensor cores' short accumulator after each call."""
    if left.dtype.is_fp8():
        return tl.dot(left, right, total, max_num_imprecise_acc=left.shape[1])
    else:
        return tl.dot(left, right, total, input_precision=precision, out_dtype=total.dtype)


@triton.jit
def as_bytes(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.uint8))


@triton.jit
def encode_e4m3(quotients: tl.tensor, keeps_ties: tl.constexpr) -> tl.tensor:
    """The bytes of the codes nearest to float32 values, which saturate."""
    bits = bits_of(quotients)
    magnitudes = tl.minimum(tl.abs(quotients), E4M3_LARGEST)
    if keeps_ties:
        # 16-bit values often fall exactly between two codes. Dropping the quotient's last five
        # bits keeps its rounding errors from breaking those ties.
        magnitudes = float_of((bits_of(magnitudes) + 16) & -32)
    # Added to a number 2²⁰ times its binade, a value is rounded to eighths of that, and the sum's
    # last bits count them. Subnormal codes share the binade 2⁻⁶.
    floor = tl.maximum(binade(magnitudes), 2.0**-6)
    eighths = bits_of(magnitudes + floor * 2.0**20) & 0x1F
    codes = ((bits_of(floor) >> 20) - ((127 - 6) << 3) + eighths) | ((bits >> 24) & 0x80)
    return tl.where((bits & MAGNITUDE) > EXPONENT, _E4M3_NAN, codes).to(tl.uint8)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """From bytes to float16, exactly."""
    codes = codes.to(tl.uint16)
    # Lined up with a float16's mantissa, a code is its value times 2⁻⁸.
    bits = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
    bits = tl.where((codes & 0x7F) == _E4M3_NAN, _FLOAT16_NAN, bits).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) * 256.0
