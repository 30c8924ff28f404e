"""Helpers for building MLIR around inline PTX."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.hopper.launch import interpreting

type Value = Any  # An MLIR value: what one CUDA thread holds in a register.


def with_twin[F: Callable[..., Any]](twin: Callable[..., Any]) -> Callable[[F], F]:
    """Makes the interpreter call `twin` in place of the decorated function."""

    def decorate(inline: F) -> F:
        @functools.wraps(inline)
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (twin if interpreting() else inline)(*args, **kwargs)

        return cast(F, choose)

    return decorate


def int_type(bits: int = 32) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def constant(value: int, bits: int = 32) -> Value:
    return mgpu.c(value, int_type(bits))


def emit(instruction: str) -> None:
    """Emits an instruction that has no operands."""

    @plgpu.inline_mgpu()
    def run(_: Any) -> None:
        mgpu.utils.inline_ptx(instruction)

    run()


def thread_in_warpgroup() -> Value:
    return arith.remui(mgpu.thread_idx(), constant(128))


def thread_bits(first: int, count: int) -> Value:
    """Of the thread's number in its warpgroup."""
    return arith.andi(arith.shrui(thread_in_warpgroup(), constant(first)), constant(2**count - 1))


def weighted(*terms: tuple[Value, int]) -> Value:
    """The sum of each value times its number."""
    return functools.reduce(arith.addi, (arith.muli(value, constant(n)) for value, n in terms))


def leading_elements(array: mgpu.FragmentedArray) -> Iterator[Value]:
    """The first element of each of this thread's registers."""
    return (llvm.extractelement(register, constant(0)) for register in array.registers.flat)


def from_registers(
    registers: Sequence[Value], like: mgpu.FragmentedArray, *, is_signed: bool | None
) -> mgpu.FragmentedArray:
    grid = np.empty(like.registers.shape, object)
    for index, register in zip(np.ndindex(grid.shape), registers, strict=True):
        grid[index] = register
    return mgpu.FragmentedArray(_registers=grid, _layout=like.layout, _is_signed=is_signed)


def locate(memref: Value, indices: Sequence[Value]) -> tuple[Value, Value]:
    """The 64-bit address of `memref[indices]`, and whether it is in bounds."""
    memref_type = ir.MemRefType(memref.type)
    strides, _ = memref_type.get_strides_and_offset()
    item_bytes = mgpu.utils.bytewidth(memref_type.element_type)
    address = llvm.ptrtoint(int_type(64), mgpu.utils.memref_ptr(memref))
    in_bounds = constant(1, bits=1)
    for index, size, stride in zip(indices, memref_type.shape, strides, strict=True):
        offset = arith.muli(arith.extui(int_type(64), index), constant(stride * item_bytes, 64))
        address = arith.addi(address, offset)
        # Compared without sign, a negative index is too large.
        below_size = arith.cmpi(arith.CmpIPredicate.ult, index, constant(size))
        in_bounds = arith.andi(in_bounds, below_size)
    return address, in_bounds
