"""Chunks that are laid out as an accumulator is: made from packed words, and stored."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import PER_LANE, SWIZZLE_BYTES, WARP, row_tiling
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value, constant, thread_bits, weighted
from pallas_kernels.hopper.ptx.pairs import unpack_pairs

_SHAPE, _LAYOUT = (64, 64), plgpu.Layout.WGMMA
_PIECE_BYTES = 16


def _plain_from_slots(slots: list[jax.Array], dtype: DTypeLike) -> jax.Array:
    pairs = unpack_pairs(jnp.stack(slots, axis=1), dtype)
    return pairs.reshape(64, len(slots), 4, 2, 2).swapaxes(2, 3).reshape(_SHAPE).astype(dtype)


@builder.with_twin(_plain_from_slots)
def from_slots(slots: list[jax.Array], dtype: DTypeLike) -> jax.Array:
    """The square that four uint32 [64 rows, 8 words] hold. No value moves.

    Word 2t + h of slot j holds the pair from column 16j + 8h + 2t, which is how wgmma shares its
    tall operand among threads.
    """
    result = plgpu.ShapeDtypeStruct(_SHAPE, jnp.dtype(dtype), layout=_LAYOUT)

    @plgpu.inline_mgpu(arg_types=([_LAYOUT] * len(slots),), return_type=result)
    def view(_: Any, slots: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        registers = [
            llvm.bitcast(pair, llvm.extractelement(words, constant(half)))
            for slot in slots
            for half in range(2)
            for words in slot.registers.flat
        ]
        grid = np.array(registers, object).reshape(mgpu.WGMMA_LAYOUT.registers_shape(_SHAPE))
        return mgpu.FragmentedArray(_registers=grid, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return view(slots)


@builder.with_twin(lambda values, size: values[:size])
def from_lanes(values: jax.Array, size: int) -> jax.Array:
    """The first `size` of float32 in `PER_LANE`, laid out to run along an accumulator's rows."""
    layout = _LAYOUT.reduce(0)
    result = plgpu.ShapeDtypeStruct((size,), values.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(PER_LANE,), return_type=result)
    def shuffle(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        sources, own = list(builder.leading_elements(values)), weighted((thread_bits(0, 2), 2))
        grid = np.empty(layout.to_mgpu().registers_shape((size,)), object)
        for i in range(grid.size):
            source, first = divmod(8 * i, WARP)
            pair = mgpu.utils.inline_ptx(
                f"{{ .reg .b32 at; add.s32 at, $3, {first}; shfl.sync.idx.b32 $0, $2, at, 31, -1; "
                "add.s32 at, at, 1; shfl.sync.idx.b32 $1, $2, at, 31, -1; }",
                sources[source],
                own,
                result_types=[ir.F32Type.get()] * 2,
                convergent=True,
            )
            grid.flat[i] = vector.from_elements(ir.VectorType.get((2,), ir.F32Type.get()), pair)
        return mgpu.FragmentedArray(_registers=grid, _layout=layout.to_mgpu(), _is_signed=None)

    return shuffle(values)


def _plain_store(chunk: jax.Array, target_smem: Ref, transpose: bool) -> None:
    target_smem[...] = chunk.T if transpose else chunk


@builder.with_twin(_plain_store)
def store_chunk(chunk: jax.Array, target_smem: Ref, transpose: bool) -> None:
    """Writes 64 rows of 128 bytes into `row_tiling`: float32, or 16 bits if they are transposed.

    Pallas would first shuffle the values among threads, and spill registers on float32.
    """
    writers = {(2, True): _turn_pairs, (4, True): _turn_floats, (4, False): _store_floats}

    @plgpu.inline_mgpu(arg_types=(_LAYOUT, plgpu.RefType(row_tiling(chunk.dtype))))
    def store(_: Any, values: mgpu.FragmentedArray, target: Value) -> None:
        address = llvm.ptrtoint(builder.int_type(), mgpu.utils.memref_ptr(target))
        writers[chunk.dtype.itemsize, transpose](list(values.registers.flat), address)

    store(chunk, target_smem)


def _turn_pairs(registers: list[Value], start: Value) -> None:
    """An instruction turns four pieces of 8 × 8, and each lane says where one row of one goes."""
    row = weighted((thread_bits(0, 3), 1), (thread_bits(4, 1), 8))
    piece = arith.xori(weighted((thread_bits(5, 2), 2), (thread_bits(3, 1), 1)), thread_bits(0, 3))
    address = weighted((start, 1), (row, SWIZZLE_BYTES), (piece, _PIECE_BYTES))
    words = [llvm.bitcast(builder.int_type(), pair) for pair in registers]
    for i in range(0, len(words), 4):
        mgpu.utils.inline_ptx(
            "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 "
            f"[$0 + {4 * i * SWIZZLE_BYTES}], {{$1, $2, $3, $4}};",
            address,
            *words[i : i + 4],
            convergent=True,
        )


def _turn_floats(registers: list[Value], start: Value) -> None:
    """One at a time, with no bank conflicts. A row of the target lies in two tiles."""
    row, tile_bytes = weighted((thread_bits(0, 2), 2)), 8 * SWIZZLE_BYTES
    piece = arith.xori(weighted((thread_bits(5, 1), 4), (thread_bits(4, 1), 1)), row)
    offsets = (
        (thread_bits(6, 1), tile_bytes),
        (row, SWIZZLE_BYTES),
        (piece, _PIECE_BYTES),
        (thread_bits(2, 2), 4),
    )
    address = weighted((start, 1), *offsets)
    for (i, pair), second in itertools.product(enumerate(registers), range(2)):
        flip, offset = 2 * (i % 2) ^ second, i // 2 * 2 * tile_bytes + second * SWIZZLE_BYTES
        _store_at(address, flip, offset, llvm.extractelement(pair, constant(second)))


def _store_floats(registers: list[Value], start: Value) -> None:
    row, piece = (
        weighted((thread_bits(5, 2), 16), (thread_bits(2, 3), 1)),
        arith.xori(thread_bits(1, 1), thread_bits(2, 3)),
    )
    address = weighted(
        (start, 1), (row, SWIZZLE_BYTES), (piece, _PIECE_BYTES), (thread_bits(0, 1), 8)
    )
    for i, pair in enumerate(registers):
        floats = (llvm.extractelement(pair, constant(j)) for j in range(2))
        _store_at(address, i // 2 * 2, i % 2 * 8 * SWIZZLE_BYTES, *floats)


def _store_at(address: Value, flip: int, offset: int, *floats: Value) -> None:
    """`flip` changes the piece of the row. The compiler would work that out ahead, and spill."""
    access, sources = ("f32", "$1") if len(floats) == 1 else ("v2.f32", "{$1, $2}")
    mgpu.utils.inline_ptx(
        f"{{ .reg .b32 at; xor.b32 at, $0, {flip * _PIECE_BYTES}; "
        f"st.shared.{access} [at + {offset}], {sources}; }}",
        address,
        *floats,
    )
