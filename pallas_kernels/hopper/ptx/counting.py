"""Integer counters in shared memory: the two steps of a counting sort."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import NOWHERE, WARPGROUP, strided
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value


def _plain_count(counters_smem: Ref, keys: jax.Array) -> None:
    counters = counters_smem[...]
    counters_smem[...] = counters.at[keys].add(1, mode="drop", wrap_negative_indices=False)


@builder.with_twin(_plain_count)
def count(counters_smem: Ref, keys: jax.Array) -> None:
    """Adds one to `counters_smem[key]` for each key that is in bounds."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), strided(keys.size)))
    def add(_: Any, counters: Value, keys: mgpu.FragmentedArray) -> None:
        for key in builder.leading_elements(keys):
            address, in_bounds = builder.locate(counters, [key])
            mgpu.utils.inline_ptx("red.shared.add.u32 [$0], 1;", address, predicate=in_bounds)

    add(counters_smem, keys)


def _plain_claim(counters_smem: Ref, keys: jax.Array) -> jax.Array:
    earlier_equals = jnp.tril(keys[:, None] == keys, -1).sum(1, dtype=jnp.int32)
    tickets = counters_smem[...][keys] + earlier_equals
    _plain_count(counters_smem, keys)
    return jnp.where((keys >= 0) & (keys < counters_smem.shape[0]), tickets, NOWHERE)


@builder.with_twin(_plain_claim)
def claim(counters_smem: Ref, keys: jax.Array) -> jax.Array:
    """Returns `counters_smem[key]++` for 128 keys, as if taken one by one in order.

    A key that is out of bounds gets `NOWHERE`.
    """
    layout = strided(WARPGROUP)
    result = plgpu.ShapeDtypeStruct((WARPGROUP,), keys.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout), return_type=result)
    def take_tickets(_: Any, counters: Value, keys: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (key,) = builder.leading_elements(keys)
        address, in_bounds = builder.locate(counters, [key])
        equals = _warp_op("match.any.sync.b32 $0, $1, 0xffffffff;", key)
        earlier_equals = arith.andi(equals, _warp_op("mov.u32 $0, %lanemask_lt;"))
        is_first = arith.cmpi(arith.CmpIPredicate.eq, earlier_equals, builder.constant(0))
        # In each warp, the first holder of a key draws tickets for all its holders.
        drawn = _add_in_warp_order(
            address, llvm.intr_ctpop(equals), arith.andi(is_first, in_bounds)
        )
        first_holder = llvm.intr_cttz(equals, is_zero_poison=True)
        first_ticket = _warp_op(
            "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", drawn, first_holder
        )
        ticket = arith.addi(first_ticket, llvm.intr_ctpop(earlier_equals))
        ticket = arith.select(in_bounds, ticket, builder.constant(NOWHERE))
        register = vector.broadcast(keys.registers.item().type, ticket)
        return builder.from_registers([register], keys, is_signed=True)

    return take_tickets(counters_smem, keys)


def _warp_op(instruction: str, *operands: Value) -> Value:
    return mgpu.utils.inline_ptx(
        instruction,
        *operands,
        result_types=builder.int_type(),
        has_side_effects=True,
        convergent=True,
    )


def _add_in_warp_order(address: Value, amount: Value, active: Value) -> Value:
    """Fetch-and-add. The four warps take turns, which keeps the sort stable."""
    warp = arith.divui(builder.thread_in_warpgroup(), builder.constant(32))
    fetched = builder.constant(0)
    for turn in range(4):
        my_turn = arith.cmpi(arith.CmpIPredicate.eq, warp, builder.constant(turn))
        before = _warp_op(
            "mov.b32 $0, 0; @$3 atom.shared.add.u32 $0, [$1], $2;",
            address,
            amount,
            arith.andi(active, my_turn),
        )
        fetched = arith.ori(fetched, before)
        mgpu.warpgroup_barrier()
    return fetched
