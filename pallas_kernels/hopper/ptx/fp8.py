"""Making fp8 codes, storing them and multiplying them.

`byte_product` overwrites the registers of an earlier one. Given a fresh accumulator each time,
ptxas starts a product before the last has been added to its total, and spills to make room.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.contract import E4M3, Ref
from pallas_kernels.hopper.common import SWIZZLE_BYTES, row_tiling
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value, constant
from pallas_kernels.hopper.ptx.quads import QUAD_LAYOUT

_TYPES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8": "s8"}
_DEPTH = 32  # Of one instruction.
# A descriptor's fixed bits: the 128-byte swizzle, and the distance between groups of eight rows.
_DESCRIPTOR = 1 << 62 | (8 * SWIZZLE_BYTES // 16) << 32


def _plain_product(old: jax.Array, x_smem: Ref, weights_smem: Ref) -> jax.Array:
    product = jnp.dot(x_smem[...].astype(old.dtype), weights_smem[...].astype(old.dtype).T)
    plgpu.commit_smem()  # The real reads go through the async proxy, and need no fence.
    return product


@builder.with_twin(_plain_product)
def byte_product(old: jax.Array, x_smem: Ref, weights_smem: Ref) -> jax.Array:
    """Returns `x @ weightsᵀ` in place of `old`, for [64, 128] and [N, 128] in `row_tiling`.

    Both are fp8 and `old` is float32, or both are int8 and it is int32.
    """
    is_integer = old.dtype == jnp.int32
    types = ".".join(_TYPES[each.dtype.name] for each in (x_smem, weights_smem))
    layout, operand = plgpu.Layout.WGMMA, plgpu.RefType(row_tiling(x_smem.dtype))
    result = plgpu.ShapeDtypeStruct(old.shape, old.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout, operand, operand), return_type=result)
    def multiply(_: Any, old: mgpu.FragmentedArray, x: Value, weights: Value) -> Any:
        count = 2 * old.registers.size
        text = _instructions(count, types, is_integer)
        return _update(old, text, [_descriptor(x), _descriptor(weights)], ["l", "l"])

    return multiply(old, x_smem, weights_smem)


def _plain_from_quads(
    total: jax.Array, slots: list[jax.Array], x_smem: Ref, first: int
) -> jax.Array:
    weights = lax.bitcast_convert_type(jnp.concatenate(slots, 1), E4M3).reshape(len(total), -1)
    x = x_smem[...][:, first : first + weights.shape[1]]
    plgpu.commit_smem()
    return total + jnp.dot(weights.astype(jnp.float32), x.astype(jnp.float32).T)


@builder.with_twin(_plain_from_quads)
def wgmma_from_quads(
    total: jax.Array, slots: list[jax.Array], x_smem: Ref, first: int
) -> jax.Array:
    """Starts `total + weights @ xᵀ` as one group, over the inputs of e4m3 `x` from `first` on.

    The weights are an even number of arrays of quads, side by side. Mosaic's own wgmma takes no
    fewer than eight, for which a tall tile has no registers.
    """
    layout = plgpu.Layout.WGMMA
    types = layout, [QUAD_LAYOUT] * len(slots), plgpu.RefType(row_tiling(E4M3))
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def start(_: Any, total: mgpu.FragmentedArray, slots: list[Any], x: Value) -> Any:
        words = [word for slot in slots for word in builder.leading_elements(slot)]
        count = 2 * total.registers.size
        products = "".join(
            f"add.s64 x, ${2 * count}, {(first + i * _DEPTH) // 16}; "
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{_DEPTH}.f32.e4m3.e4m3 "
            f"{_operands(0, count)}, {_operands(2 * count + 1 + 4 * i, 4)}, x, 1, 1, 1; "
            for i in range(len(words) // 4)
        )
        text = (
            f"{{ .reg .b64 x; wgmma.fence.sync.aligned; {products}"
            "wgmma.commit_group.sync.aligned; }"
        )
        return _update(total, text, [_descriptor(x), *words], ["l", *"r" * len(words)])

    return start(total, slots, x_smem)


def _update(
    old: mgpu.FragmentedArray, text: str, inputs: list[Value], constraints: list[str]
) -> mgpu.FragmentedArray:
    """Runs PTX whose operands are an accumulator's registers, the same again, and `inputs`."""
    values = [llvm.extractelement(r, constant(i)) for r in old.registers.flat for i in (0, 1)]
    count, scalar = len(values), old.mlir_dtype
    written = "=r" if isinstance(scalar, ir.IntegerType) else "=f"
    output = llvm.inline_asm(
        llvm.StructType.get_literal([scalar] * count),
        [*values, *inputs],
        text,
        ",".join([written] * count + [*map(str, range(count)), *constraints]),
        has_side_effects=True,
    )
    registers = list(old.registers.flat)
    for i in range(count):
        value = llvm.extractvalue(scalar, output, [i])
        registers[i // 2] = llvm.insertelement(registers[i // 2], value, constant(i % 2))
    return builder.from_registers(registers, old, is_signed=old.is_signed)


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _descriptor(smem: Value) -> Value:
    address = llvm.ptrtoint(builder.int_type(), mgpu.utils.memref_ptr(smem))
    in_sixteens = arith.shrui(arith.andi(address, constant(0x3FFFF)), constant(4))
    return arith.ori(arith.extui(builder.int_type(64), in_sixteens), constant(_DESCRIPTOR, 64))


def _instructions(count: int, types: str, is_integer: bool) -> str:
    """For `count` accumulator registers, which come as outputs, as inputs, and then descriptors."""
    x, weights = f"${2 * count}", f"${2 * count + 1}"
    sums, signs = ("s32", "") if is_integer else ("f32", ", 1, 1")
    products = "".join(
        f"add.s64 a, {x}, {k // 16}; add.s64 b, {weights}, {k // 16}; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{_DEPTH}.{sums}.{types} "
        f"{_operands(0, count)}, a, b, {1 if k else 'keep'}{signs}; "
        for k in range(0, SWIZZLE_BYTES, _DEPTH)
    )
    # `keep` is always false, but ptxas cannot tell, so it leaves the registers where they are.
    return (
        f"{{ .reg .b64 a, b; .reg .pred keep; setp.eq.b64 keep, {x}, {weights}; "
        f"wgmma.fence.sync.aligned; {products}"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
    )


@builder.with_twin(jnp.divide)
def divide_as_xla(values: jax.Array, divisor: jax.Array) -> jax.Array:
    """For an accumulator-shaped array and a scalar. Its last bit decides ties between codes."""
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout, plgpu.Layout.WG_SPLAT(())), return_type=result)
    def divide(_: Any, values: mgpu.FragmentedArray, divisor: mgpu.FragmentedArray) -> Any:
        registers = list(values.registers.flat)
        for i, j in itertools.product(range(len(registers)), range(2)):
            operands = llvm.extractelement(registers[i], constant(j)), divisor.registers.item()
            quotient = mgpu.utils.inline_ptx(
                "div.full.f32 $0, $1, $2;", *operands, result_types=ir.F32Type.get()
            )
            registers[i] = llvm.insertelement(registers[i], quotient, constant(j))
        return builder.from_registers(registers, values, is_signed=None)

    return divide(values, divisor)


def _plain_put(target_gmem: Ref, codes: jax.Array) -> None:
    target_gmem[...] = codes.reshape(64, 2, 8, 4, 2).swapaxes(2, 3).reshape(codes.shape)


@builder.with_twin(_plain_put)
def put_shuffled(target_gmem: Ref, codes: jax.Array) -> None:
    """Stores an accumulator of bytes [64, 128]. In a row, a thread's own end up side by side."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA))
    def store(_: Any, target: Value, codes: mgpu.FragmentedArray) -> None:
        row = builder.weighted((builder.thread_bits(5, 2), 16), (builder.thread_bits(2, 3), 1))
        address, _ = builder.locate(
            target, [row, builder.weighted((builder.thread_bits(0, 2), 16))]
        )
        pairs = [mgpu.utils.bitcast(pair, builder.int_type(16)) for pair in codes.registers.flat]
        packing = "".join(f"mov.b32 w{i}, {{${2 * i + 1}, ${2 * i + 2}}}; " for i in range(4))
        for half, lower in itertools.product(range(2), range(2)):
            offset = 64 * half + 8 * SWIZZLE_BYTES * lower
            mgpu.utils.inline_ptx(
                f"{{ .reg .b32 w<4>; {packing}"
                f"st.global.v4.b32 [$0 + {offset}], {{w0, w1, w2, w3}}; }}",
                address,
                *pairs[16 * half + lower : 16 * (half + 1) : 2],
            )

    store(target_gmem, codes)
