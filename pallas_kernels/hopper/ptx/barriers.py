"""Variants of two Pallas operations on barriers.

`inline_mgpu` takes no barrier. So each of these calls the Pallas operation, and then amends the
last instruction that it left behind.
"""

import re
from collections.abc import Callable
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.ptx import builder

_EVICT_FIRST = 0x12F0 << 48  # The bits of that L2 cache policy.


def _plain_arrive(barrier: Ref) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(barrier)


@builder.with_twin(_plain_arrive)
def arrive_after_copied_rows(barrier: Ref) -> None:
    """Arrives once this warpgroup's `copy_rows` have landed, without waiting for them."""

    def defer(arrival: Any) -> None:
        # Every thread must arrive for itself: a leader would not wait for the others' rows.
        _ptx_of(arrival, expected=r"^mbarrier\.arrive\S* _, \[\$0\], 1;$")
        deferred = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"
        mgpu.utils.inline_ptx(deferred, arrival.operands[0])
        arrival.erase()

    plgpu.barrier_arrive(barrier)
    _amend_last(defer)


@builder.with_twin(plgpu.copy_gmem_to_smem)
def stream_to_smem(source_gmem: Ref, target_smem: Ref, barrier: Ref) -> None:
    """`plgpu.copy_gmem_to_smem`, with a hint to L2 that this data is the first to evict."""

    def add_hint(copy: Any) -> None:
        if isinstance(copy, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp):  # Until JAX 0.12.
            operands = copy.dstMem, copy.tmaDescriptor, copy.coordinates, copy.mbar, ()
            policy = builder.constant(_EVICT_FIRST, 64)
            nvvm.cp_async_bulk_tensor_shared_cluster_global(
                *operands, l2_cache_hint=policy, predicate=copy.predicate
            )
            copy.erase()
            return
        text = _ptx_of(copy, expected=r"::bytes \[.*\];")
        text = text.replace("::bytes [", "::bytes.L2::cache_hint [")
        copy.asm_string = ir.StringAttr.get(text.replace("];", f"], {_EVICT_FIRST};"))

    plgpu.copy_gmem_to_smem(source_gmem, target_smem, barrier)
    _amend_last(add_hint)


def _amend_last(amend: Callable[[Any], None]) -> None:
    """Calls `amend` on the last MLIR operation. What it emits goes before that."""

    @plgpu.inline_mgpu()
    def run(_: Any) -> None:
        operations = ir.InsertionPoint.current.block.operations
        last = operations[len(operations) - 1]
        with ir.InsertionPoint(last):
            amend(last)

    run()


def _ptx_of(operation: Any, expected: str) -> str:
    text: str = operation.asm_string.value if isinstance(operation, llvm.InlineAsmOp) else ""
    if not re.search(expected, text):
        raise NotImplementedError(
            f"moe_jax does not support this version of JAX: it expected PTX like {expected}, "
            f"but found {text or operation.name}."
        )
    return text
