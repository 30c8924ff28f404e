"""A product that is only 16 deep, with both operands read straight from global memory.

It uses the older `mma`, whose sums lie in the registers just as wgmma's do. So it needs no shared
memory, and can follow any main loop.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.compat import READ_ONLY_REF
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value, constant, thread_bits, weighted

_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def _plain_product(total: jax.Array, left_gmem: Ref, right_gmem: Ref) -> jax.Array:
    left, right = (ref[...].astype(jnp.float32) for ref in (left_gmem, right_gmem))
    return total + jnp.dot(left, right.T)


@builder.with_twin(_plain_product)
def add_thin_product(total: jax.Array, left_gmem: Ref, right_gmem: Ref) -> jax.Array:
    """Returns `total + left @ rightᵀ`, for 16-bit [64, 16] and [N, 16]."""
    layout, kind = plgpu.Layout.WGMMA, _TYPES[jnp.dtype(left_gmem.dtype).name]
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=layout)
    instruction = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    @plgpu.inline_mgpu(arg_types=(layout, READ_ONLY_REF, READ_ONLY_REF), return_type=result)
    def multiply(_: Any, total: mgpu.FragmentedArray, left: Value, right: Value) -> Any:
        row = thread_bits(2, 3)
        own_row = weighted((thread_bits(5, 2), 16), (row, 1))
        # A thread takes four neighbours. That shuffles the sum's terms, but in both operands alike.
        column = weighted((thread_bits(0, 2), 4))
        (a0, a2), (a1, a3) = (_load_four(left, own_row, column, below) for below in (0, 8))
        registers = list(total.registers.flat)
        starts = range(0, len(registers), 2)  # Each pair has 8 columns.
        for i, b in zip(
            starts, [_load_four(right, row, column, 4 * i) for i in starts], strict=True
        ):
            sums = [
                llvm.extractelement(r, constant(j)) for r in registers[i : i + 2] for j in (0, 1)
            ]
            operands = a0, a1, a2, a3, *b, *sums
            results = mgpu.utils.inline_ptx(
                instruction, *operands, result_types=[ir.F32Type.get()] * 4, convergent=True
            )
            for j, value in enumerate(results):
                at = i + j // 2
                registers[at] = llvm.insertelement(registers[at], value, constant(j % 2))
        return builder.from_registers(registers, total, is_signed=None)

    return multiply(total, left_gmem, right_gmem)


def _load_four(matrix: Value, row: Value, column: Value, rows_below: int) -> tuple[Value, ...]:
    """As two words."""
    address, _ = builder.locate(matrix, [row, column])
    offset = rows_below * matrix.type.get_strides_and_offset()[0][0] * 2
    return mgpu.utils.inline_ptx(
        f"ld.global.v2.b32 {{$0, $1}}, [$2 + {offset}];",
        address,
        result_types=[builder.int_type()] * 2,
        has_side_effects=True,
    )
