"""Loads and stores of global memory with an index per element.

Where a layout gives a thread several neighbouring elements, they move as one access of up to 16
bytes. The last index must then count up by one along the last axis, from a multiple of that
axis's length, while the other indices stay the same.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import Layout
from pallas_kernels.hopper.compat import READ_ONLY_REF
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value


def _plain_take(ref_gmem: Ref, *indices: jax.Array, layout: Layout) -> jax.Array:
    del layout
    first, *others = indices
    start, size = jnp.int32(0), ref_gmem.shape[0]
    if jnp.ndim(first) == 0:  # Reading it all would look like a race with the other rows' writers.
        start, size = jnp.clip(first, 0, size - 1), 1
    places = ref_gmem[pl.ds(start, size)].at[first - start, *others]
    return places.get(mode="fill", fill_value=0, wrap_negative_indices=False)


@builder.with_twin(_plain_take)
def take(ref_gmem: Ref, *indices: jax.Array, layout: Layout) -> jax.Array:
    """Returns `ref_gmem[indices]`, with zeros where an index is out of bounds."""
    arrays = _broadcast(indices, layout)
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, ref_gmem.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, [layout] * len(arrays)), return_type=result)
    def load(_: Any, memref: Value, arrays: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        vector = ir.VectorType.get((_vector_length(layout),), memref.type.element_type)
        registers = [_load(vector, *place) for place in _places(memref, arrays)]
        is_signed = mgpu.utils.is_signed(ref_gmem.dtype)
        return builder.from_registers(registers, arrays[0], is_signed=is_signed)

    return load(ref_gmem, arrays)


def _plain_put(ref_gmem: Ref, *indices: jax.Array, values: jax.Array, layout: Layout) -> None:
    # Neighbours go in runs as long as possible, because each store is slow to interpret.
    length = math.gcd(values.shape[-1], ref_gmem.shape[-1]) if _vector_length(layout) > 1 else 1
    *starts, runs = (a.reshape(-1, length) for a in jnp.broadcast_arrays(*indices, values))

    @pl.loop(0, len(runs))
    def _(i: jax.Array) -> None:
        at = [start[i, 0] for start in starts]
        inside = [(j >= 0) & (j < size) for j, size in zip(at, ref_gmem.shape, strict=True)]

        @pl.when(jnp.stack(inside).all())
        def _() -> None:
            ref_gmem[*at[:-1], pl.ds(at[-1], length)] = runs[i]


@builder.with_twin(_plain_put)
def put(ref_gmem: Ref, *indices: jax.Array, values: jax.Array, layout: Layout) -> None:
    """Sets `ref_gmem[indices] = values`, except where an index is out of bounds."""
    arrays = _broadcast((*indices, values), layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [layout] * len(arrays)))
    def store(_: Any, memref: Value, arrays: list[mgpu.FragmentedArray]) -> None:
        *indices, values = arrays
        for register, place in zip(values.registers.flat, _places(memref, indices), strict=True):
            _store(register, *place)

    store(ref_gmem, arrays)


def _plain_put_turned(
    ref_gmem: Ref, row: jax.Array, column: jax.Array, count: jax.Array, values: jax.Array
) -> None:
    @pl.loop(0, jnp.where(column < ref_gmem.shape[1], jnp.minimum(count, values.shape[1]), 0))
    def _(i: jax.Array) -> None:
        ref_gmem[row + i, pl.ds(column, len(values))] = values[:, i]


@builder.with_twin(_plain_put_turned)
def put_turned(
    ref_gmem: Ref, row: jax.Array, column: jax.Array, count: jax.Array, values: jax.Array
) -> None:
    """Stores the first `count` columns of a 32-bit accumulator [64, N] as rows, from `row` on.

    The rows must exist, and `column` must leave room for all 64 or none. With `put`, the compiler
    would work out every index ahead, and spill them.
    """
    scalar = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [scalar] * 3, plgpu.Layout.WGMMA))
    def store(_: Any, memref: Value, scalars: list[Any], values: mgpu.FragmentedArray) -> None:
        row, column, count = (each.registers.item() for each in scalars)
        down = builder.weighted((builder.thread_bits(0, 2), 2))
        across = builder.weighted((builder.thread_bits(5, 2), 16), (builder.thread_bits(2, 3), 1))
        at = [arith.addi(row, down), arith.addi(column, across)]
        address, in_bounds = builder.locate(memref, at)
        own_count = arith.select(in_bounds, arith.subi(count, down), builder.constant(0))
        row_bytes = 4 * memref.type.get_strides_and_offset()[0][0]
        for i, (upper, lower) in enumerate(values.registers.reshape(-1, 2)):
            for j in range(2):
                offset = (8 * i + j) * row_bytes
                mgpu.utils.inline_ptx(
                    f"{{ .reg .pred live; setp.gt.s32 live, $1, {8 * i + j}; "
                    f"@live st.global.b32 [$0 + {offset}], $2; "
                    f"@live st.global.b32 [$0 + {offset + 32}], $3; }}",
                    address,
                    own_count,
                    *(llvm.extractelement(pair, builder.constant(j)) for pair in (upper, lower)),
                )

    store(ref_gmem, [jnp.int32(each) for each in (row, column, count)], values)


@builder.with_twin(lambda *_, layout: None)
def prefetch(ref_gmem: Ref, *indices: jax.Array, layout: Layout) -> None:
    """Starts to cache `ref_gmem[indices]`, except where an index is out of bounds."""
    arrays = _broadcast(indices, layout)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, [layout] * len(arrays)))
    def start(_: Any, memref: Value, arrays: list[mgpu.FragmentedArray]) -> None:
        for address, in_bounds in _places(memref, arrays):
            mgpu.utils.inline_ptx("prefetch.global.L1 [$0];", address, predicate=in_bounds)

    start(ref_gmem, arrays)


def _vector_length(layout: Layout) -> int:
    native = layout.to_mgpu()
    return native.vector_length if isinstance(native, mgpu.TiledLayout) else native.vec_size


def _broadcast(arrays: Sequence[jax.Array], layout: Layout) -> list[jax.Array]:
    return [plgpu.layout_cast(array, layout) for array in jnp.broadcast_arrays(*arrays)]


def _places(memref: Value, indices: list[mgpu.FragmentedArray]) -> Iterator[tuple[Value, Value]]:
    for index in zip(*map(builder.leading_elements, indices), strict=True):
        yield builder.locate(memref, index)


def _words(vector: ir.Type) -> tuple[ir.VectorType, str]:
    """`vector` seen as 32-bit words, and the PTX type of an access that moves them."""
    count = mgpu.utils.bytewidth(vector) // 4
    return ir.VectorType.get((count,), builder.int_type()), {1: "b32", 2: "v2.b32", 4: "v4.b32"}[
        count
    ]


def _load(vector: ir.Type, address: Value, in_bounds: Value) -> Value:
    words_type, access = _words(vector)
    (count,) = words_type.shape
    targets = [f"${i}" for i in range(count)]
    # A predicate in place of a branch lets a thread keep many loads in flight.
    words = mgpu.utils.inline_ptx(
        "".join(f"mov.b32 {target}, 0; " for target in targets)
        + f"@${count + 1} ld.global.{access} {{{', '.join(targets)}}}, [${count}];",
        address,
        in_bounds,
        result_types=[builder.int_type()] * count,
        has_side_effects=True,
    )
    register = llvm.mlir_undef(words_type)
    for i, word in enumerate(words):
        register = llvm.insertelement(register, word, builder.constant(i))
    return mgpu.utils.bitcast(register, vector)


def _store(register: Value, address: Value, in_bounds: Value) -> None:
    words_type, access = _words(register.type)
    (count,) = words_type.shape
    packed = mgpu.utils.bitcast(register, words_type)
    words = [llvm.extractelement(packed, builder.constant(i)) for i in range(count)]
    sources = ", ".join(f"${i + 1}" for i in range(count))
    instruction = f"st.global.{access} [$0], {{{sources}}};"
    mgpu.utils.inline_ptx(instruction, address, *words, predicate=in_bounds)
