"""An fp8 wgmma that overwrites the registers of an earlier one.

Given a fresh accumulator each time, ptxas starts a product before the last has been added to its
total, and spills to make room for both.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import SWIZZLE_BYTES, row_tiling
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value, constant

_DEPTH = 32  # Of one instruction.
# A descriptor's fixed bits: the 128-byte swizzle, and the distance between groups of eight rows.
_DESCRIPTOR = 1 << 62 | (8 * SWIZZLE_BYTES // 16) << 32


def _plain_product(old: jax.Array, x_smem: Ref, weights_smem: Ref) -> jax.Array:
    product = jnp.dot(x_smem[...].astype(jnp.float32), weights_smem[...].astype(jnp.float32).T)
    plgpu.commit_smem()  # The real reads go through the async proxy, and need no fence.
    return product


@builder.with_twin(_plain_product)
def fp8_product(old: jax.Array, x_smem: Ref, weights_smem: Ref) -> jax.Array:
    """Returns `x @ weightsᵀ` in place of `old`, for e4m3 [64, 128] and [N, 128] in `row_tiling`."""
    layout, operand = plgpu.Layout.WGMMA, plgpu.RefType(row_tiling(x_smem.dtype))
    result = plgpu.ShapeDtypeStruct(old.shape, old.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout, operand, operand), return_type=result)
    def multiply(_: Any, old: mgpu.FragmentedArray, x: Value, weights: Value) -> Any:
        values = [llvm.extractelement(r, constant(i)) for r in old.registers.flat for i in (0, 1)]
        count, float32 = len(values), ir.F32Type.get()
        output = llvm.inline_asm(
            llvm.StructType.get_literal([float32] * count),
            [*values, _descriptor(x), _descriptor(weights)],
            _instructions(count),
            ",".join(["=f"] * count + [str(i) for i in range(count)] + ["l", "l"]),
            has_side_effects=True,
        )
        registers = list(old.registers.flat)
        for i in range(count):
            value = llvm.extractvalue(float32, output, [i])
            registers[i // 2] = llvm.insertelement(registers[i // 2], value, constant(i % 2))
        return builder.from_registers(registers, old, is_signed=None)

    return multiply(old, x_smem, weights_smem)


def _descriptor(smem: Value) -> Value:
    address = llvm.ptrtoint(builder.int_type(), mgpu.utils.memref_ptr(smem))
    in_sixteens = arith.shrui(arith.andi(address, constant(0x3FFFF)), constant(4))
    return arith.ori(arith.extui(builder.int_type(64), in_sixteens), constant(_DESCRIPTOR, 64))


def _instructions(count: int) -> str:
    """For `count` accumulator registers, which come as outputs, as inputs, and then descriptors."""
    totals = ", ".join(f"${i}" for i in range(count))
    x, weights = f"${2 * count}", f"${2 * count + 1}"
    products = "".join(
        f"add.s64 a, {x}, {k // 16}; add.s64 b, {weights}, {k // 16}; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{_DEPTH}.f32.e4m3.e4m3 "
        f"{{{totals}}}, a, b, {1 if k else 'keep'}, 1, 1; "
        for k in range(0, SWIZZLE_BYTES, _DEPTH)
    )
    # `keep` is always false, but ptxas cannot tell, so it leaves the registers where they are.
    return (
        f"{{ .reg .b64 a, b; .reg .pred keep; setp.eq.b64 keep, {x}, {weights}; "
        f"wgmma.fence.sync.aligned; {products}"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
    )
