"""Arithmetic on uint32 words that each hold two bfloat16, the first in the low half.

Subnormal inputs keep their value.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import PER_ROW
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value

_LIFT = 2.0**16  # The twins scale by this, since a CPU takes subnormal numbers for zero.


def unpack_pairs(words: jax.Array, dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    """For the twins: uint32 [...] to float32 [..., 2]."""
    return lax.bitcast_convert_type(words, dtype).astype(jnp.float32)


def _lifted(words: jax.Array) -> jax.Array:
    halves = lax.bitcast_convert_type(words, jnp.uint16)
    subnormal = jnp.where(halves >> 15, -1.0, 1.0) * (halves & 0x7F) * (2.0**-133 * _LIFT)
    return jnp.where(halves & 0x7F80, unpack_pairs(words) * _LIFT, subnormal)


def _pack(values: jax.Array, dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    return lax.bitcast_convert_type(values.astype(dtype), jnp.uint32)


def _each_word(instructions: str, *arrays: jax.Array) -> jax.Array:
    """Runs PTX on every word of accumulator-shaped arrays, or of vectors along their rows."""
    layout = plgpu.Layout.WGMMA if arrays[0].ndim == 2 else PER_ROW
    operands = [plgpu.layout_cast(array, layout) for array in jnp.broadcast_arrays(*arrays)]
    result = plgpu.ShapeDtypeStruct(operands[0].shape, jnp.dtype("uint32"), layout=layout)

    def run(*registers: Value) -> Value:
        output = llvm.mlir_undef(registers[0].type)
        for i in map(builder.constant, range(registers[0].type.shape[0])):
            words = (llvm.extractelement(register, i) for register in registers)
            word = mgpu.utils.inline_ptx(instructions, *words, result_types=builder.int_type())
            output = llvm.insertelement(output, word, i)
        return output

    @plgpu.inline_mgpu(arg_types=([layout] * len(operands),), return_type=result)
    def apply(_: Any, operands: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        registers = list(map(run, *(operand.registers.flat for operand in operands)))
        return builder.from_registers(registers, operands[0], is_signed=False)

    return apply(operands)


def _instruction(name: str, twin: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    @builder.with_twin(lambda *arrays: _pack(twin(*arrays)))
    def run(*arrays: jax.Array) -> jax.Array:
        places = ", ".join(f"${i}" for i in range(len(arrays) + 1))
        return _each_word(f"{name}.rn.bf16x2 {places};", *arrays)

    return run


subtract_pairs = _instruction("sub", lambda a, b: unpack_pairs(a) - unpack_pairs(b))
multiply_pairs = _instruction("mul", lambda a, b: _lifted(a) * unpack_pairs(b) / _LIFT)
multiply_add_pairs = _instruction(
    "fma", lambda a, b, c: unpack_pairs(a) * unpack_pairs(b) + unpack_pairs(c)
)


@builder.with_twin(lambda words, mask, flip: (words & mask * 0x10001) ^ flip * 0x10001)
def mask_and_flip(words: jax.Array, mask: int, flip: int) -> jax.Array:
    """`(half & mask) ^ flip`. ptxas would spend an instruction on each constant."""
    return _each_word(f"lop3.b32 $0, $1, {mask * 0x10001}, {flip * 0x10001}, 0x6a;", words)


@builder.with_twin(lambda words, factor: _pack(unpack_pairs(words) * factor, jnp.float16))
def pairs_to_float16(words: jax.Array, factor: float) -> jax.Array:
    """Pairs of float16, `factor` times as large."""
    return _each_word(
        "{ .reg .b32 low, high; shl.b32 low, $1, 16; and.b32 high, $1, 0xffff0000; "
        f"mul.f32 low, low, {factor}; mul.f32 high, high, {factor}; "
        "cvt.rn.f16x2.f32 $0, high, low; }",
        words,
    )


@builder.with_twin(lambda words_smem, shape: words_smem[...].reshape(shape))
def load_words(words_smem: Ref, shape: tuple[int, int]) -> jax.Array:
    """Reads contiguous shared memory as an accumulator-shaped array."""
    return plgpu.load(words_smem.reshape(shape), layout=plgpu.Layout.WGMMA, optimized=False)
