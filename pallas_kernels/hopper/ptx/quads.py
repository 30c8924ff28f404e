"""Making wgmma's tall operand out of 8-bit codes, of which a thread holds four neighbours.

In a row of uint32 [64, 4], each of four threads has a word of such codes, lowest byte first.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.contract import E4M3, WORDS, Ref
from pallas_kernels.hopper.common import along
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value, constant

_ROWS, _WGMMA = 64, plgpu.Layout.WGMMA
_SHAPE = _ROWS, 4
QUAD_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling((_SHAPE, (16, 4), (8, 4), (1,))),
    warp_dims=(-7,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
_QUADS = plgpu.ShapeDtypeStruct(_SHAPE, jnp.dtype("uint32"), layout=QUAD_LAYOUT)


def _plain_words_in_order(words_smem: Ref) -> jax.Array:
    return words_smem[...].reshape(_ROWS, 4, 2).swapaxes(1, 2).reshape(_ROWS, WORDS)


@builder.with_twin(_plain_words_in_order)
def load_words_in_order(words_smem: Ref) -> jax.Array:
    """Reads contiguous packed words as an accumulator [64, 8], a row's even ones before its odd.

    That is the order of their inputs, so a thread gets four neighbours in each slot.
    """
    shape = _ROWS, WORDS
    row, place = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=_WGMMA) for i in (0, 1))
    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype("uint32"), layout=_WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _WGMMA), return_type=result)
    def load(_: Any, memref: Value, offsets: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        start = llvm.ptrtoint(builder.int_type(), mgpu.utils.memref_ptr(memref))
        registers = [
            _register(
                *mgpu.utils.inline_ptx(
                    "ld.shared.b32 $0, [$2]; ld.shared.b32 $1, [$2 + 8];",
                    builder.weighted((start, 1), (offset, 4)),
                    result_types=[builder.int_type()] * 2,
                    has_side_effects=True,
                )
            )
            for offset in builder.leading_elements(offsets)
        ]
        return builder.from_registers(registers, offsets, is_signed=False)

    return load(words_smem, WORDS * row + 2 * (place & 3) + (place >> 2))


def spread_over_quads(per_row: jax.Array) -> jax.Array:
    return along(per_row, _SHAPE, 0, QUAD_LAYOUT)


@builder.with_twin(lambda words: (words[:, ::2], words[:, 1::2]))
def even_and_odd(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The columns of an accumulator of uint32 [64, 8]. No value moves."""

    @plgpu.inline_mgpu(arg_types=(_WGMMA,), return_type=(_QUADS, _QUADS))
    def view(_: Any, words: mgpu.FragmentedArray) -> tuple[mgpu.FragmentedArray, ...]:
        return tuple(
            _quads([llvm.extractelement(pair, constant(i)) for pair in words.registers.flat])
            for i in range(2)
        )

    return view(words)


def _plain_pick(first: jax.Array, second: jax.Array, choices: jax.Array | int) -> jax.Array:
    pool = jnp.concatenate([lax.bitcast_convert_type(w, jnp.uint8) for w in (first, second)], -1)
    nibbles = jnp.broadcast_to(jnp.uint32(choices), _SHAPE)[..., None] >> 4 * lax.iota("uint32", 4)
    picked = jnp.take_along_axis(pool, nibbles & 7, axis=-1)
    return lax.bitcast_convert_type(jnp.where(nibbles & 8, (picked >> 7) * 255, picked), jnp.uint32)


@builder.with_twin(_plain_pick)
def pick_bytes(first: jax.Array, second: jax.Array, choices: jax.Array | int) -> jax.Array:
    """Of the eight bytes of two words, those that the four low nibbles of `choices` name."""
    return _each_quad("prmt.b32 $0, $1, $2, $3;", first, second, jnp.uint32(choices))


def _plain_round(*floats: jax.Array) -> jax.Array:
    values = lax.bitcast_convert_type(jnp.stack(floats, -1), jnp.float32)
    return lax.bitcast_convert_type(values.astype(E4M3), jnp.uint32)


@builder.with_twin(_plain_round)
def round_to_quads(*floats: jax.Array) -> jax.Array:
    """The e4m3 codes of four float32, which come as their bits."""
    return _each_quad(
        "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
        "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }",
        *floats,
    )


def _each_quad(instructions: str, *arrays: jax.Array) -> jax.Array:
    @plgpu.inline_mgpu(arg_types=([QUAD_LAYOUT] * len(arrays),), return_type=_QUADS)
    def apply(_: Any, operands: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        return _quads(
            [
                mgpu.utils.inline_ptx(instructions, *words, result_types=builder.int_type())
                for words in zip(*map(builder.leading_elements, operands), strict=True)
            ]
        )

    return apply([plgpu.layout_cast(array, QUAD_LAYOUT) for array in jnp.broadcast_arrays(*arrays)])


def _register(*words: Value) -> Value:
    return vector.from_elements(ir.VectorType.get((len(words),), builder.int_type()), words)


def _quads(words: list[Value]) -> mgpu.FragmentedArray:
    layout = QUAD_LAYOUT.to_mgpu()
    grid = np.array([*map(_register, words)], object).reshape(layout.registers_shape(_SHAPE))
    return mgpu.FragmentedArray(_registers=grid, _layout=layout, _is_signed=False)
