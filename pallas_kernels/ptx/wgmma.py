"""wgmma on weights whose shared memory has square tiling.

One wgmma should span the gate's and the up matrix's columns, so they must share a buffer, and TMA
can only fill half of a buffer if that half is contiguous. 64 × 64 tiling makes it so. The hardware
takes that tiling, but `plgpu.wgmma` does not.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import ROW_TILING, SQUARE_TILING, Ref
from pallas_kernels.ptx import builder
from pallas_kernels.ptx.builder import Value


def _like(shape: tuple[int, ...]) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), layout=plgpu.Layout.WGMMA)


@builder.with_twin(lambda shape: jnp.zeros(shape, jnp.float32))
def zero_accumulator(shape: tuple[int, int]) -> jax.Array:
    @plgpu.inline_mgpu(return_type=_like(shape))
    def zero(_: Any) -> mgpu.FragmentedArray:
        return mgpu.WGMMAAccumulator.zero(*shape).value

    return zero()


def _plain_wgmma(total: jax.Array, x_smem: Ref, weights_smem: Ref, *, swap: bool) -> jax.Array:
    product = jnp.dot(x_smem[...].astype(jnp.float32), weights_smem[...].astype(jnp.float32))
    plgpu.commit_smem()  # The real reads go through the async proxy, and need no fence.
    return total + (product.T if swap else product)


@builder.with_twin(_plain_wgmma)
def wgmma(total: jax.Array, x_smem: Ref, weights_smem: Ref, *, swap: bool) -> jax.Array:
    """Starts `total + x @ weights`, with the product transposed if `swap`, as one wgmma group.

    The result may only go into another `wgmma`, or into `finish_wgmma`.
    """
    types = plgpu.Layout.WGMMA, plgpu.RefType(ROW_TILING), plgpu.RefType(SQUARE_TILING)

    @plgpu.inline_mgpu(arg_types=types, return_type=_like(total.shape))
    def start(_: Any, total: mgpu.FragmentedArray, x: Value, weights: Value) -> Any:
        operands = [x, weights]
        if swap:
            operands = [mgpu.memref_transpose(tiled, (1, 0, 3, 2)) for tiled in (weights, x)]
        accumulator = mgpu.WGMMAAccumulator.from_registers(total, sync=False)
        accumulator = mgpu.wgmma(accumulator, *operands)
        mgpu.utils.inline_ptx("wgmma.commit_group.sync.aligned;", convergent=True)
        return accumulator.value

    return start(total, x_smem, weights_smem)


@builder.with_twin(lambda totals: totals)
def finish_wgmma(totals: list[jax.Array]) -> list[jax.Array]:
    """Waits for every wgmma, and returns `totals` ready to be read."""
    plgpu.wgmma_wait(0)
    # Without the barrier, the compiler could read the registers before the wait.
    return jax.lax.optimization_barrier(totals)
