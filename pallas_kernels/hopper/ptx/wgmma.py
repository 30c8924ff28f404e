"""wgmma on weights in registers, or in shared memory, in row or square tiling.

One wgmma should span the gate's and the up matrix's columns, so they must share a buffer, and TMA
can only fill half of a buffer if that half is contiguous. 64 × 64 tiling makes it so. The hardware
takes that tiling, but `plgpu.wgmma` does not.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Ref
from pallas_kernels.hopper.common import ROW_TILING
from pallas_kernels.hopper.ptx import builder
from pallas_kernels.hopper.ptx.builder import Value


def _like(shape: tuple[int, ...]) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), layout=plgpu.Layout.WGMMA)


@builder.with_twin(lambda shape: jnp.zeros(shape, jnp.float32))
def zero_accumulator(shape: tuple[int, int]) -> jax.Array:
    @plgpu.inline_mgpu(return_type=_like(shape))
    def zero(_: Any) -> mgpu.FragmentedArray:
        return mgpu.WGMMAAccumulator.zero(*shape).value

    return zero()


class Shared(NamedTuple):
    """A matrix in shared memory."""

    smem: Ref
    tiling: tuple[Any, ...]
    is_transposed: bool = False

    @property
    def T(self) -> "Shared":
        return self._replace(is_transposed=not self.is_transposed)


def _plain_wgmma(total: jax.Array, a: Shared, b: Shared) -> jax.Array:
    def load(matrix: Shared) -> jax.Array:
        values = matrix.smem[...]
        if values.ndim == 4:  # It lies in explicit tiles.
            values = values.swapaxes(1, 2).reshape(len(values) * values.shape[2], -1)
        return values.T if matrix.is_transposed else values

    left, right = load(a), load(b)
    plgpu.commit_smem()  # The real reads go through the async proxy, and need no fence.
    return total + jnp.dot(left.astype(jnp.float32), right.astype(jnp.float32))


@builder.with_twin(_plain_wgmma)
def wgmma(total: jax.Array, a: Shared, b: Shared) -> jax.Array:
    """Starts `total + a @ b` as one wgmma group.

    The result may only go into another `wgmma`, or into `finish_wgmma`.
    """
    types = plgpu.Layout.WGMMA, plgpu.RefType(a.tiling), plgpu.RefType(b.tiling)

    @plgpu.inline_mgpu(arg_types=types, return_type=_like(total.shape))
    def start(_: Any, total: mgpu.FragmentedArray, left: Value, right: Value) -> Any:
        left, right = _in_tiles(left), _in_tiles(right)
        left = _transposed(left) if a.is_transposed else left
        return _start_group(total, left, _transposed(right) if b.is_transposed else right)

    return start(total, a.smem, b.smem)


def _in_tiles(matrix: Value) -> Value:
    """Swizzled rows of 128 bytes lie as `ROW_TILING` would lay them."""
    if len(shape := matrix.type.shape) == 4:
        return matrix
    return mgpu.memref_reshape(matrix, (shape[0] // 8, 1, 8, shape[1]))


def _transposed(tiled: Value) -> Value:
    return mgpu.memref_transpose(tiled, (1, 0, 3, 2))


def _plain_from_registers(total: jax.Array, weights: jax.Array, x_smem: Ref) -> jax.Array:
    product = jnp.dot(weights.astype(jnp.float32), x_smem[...].astype(jnp.float32).T)
    plgpu.commit_smem()
    return total + product


@builder.with_twin(_plain_from_registers)
def wgmma_from_registers(total: jax.Array, weights: jax.Array, x_smem: Ref) -> jax.Array:
    """Starts `total + weights @ xᵀ`, for weights [64 columns, 64 inputs]."""
    types = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA, plgpu.RefType(ROW_TILING)

    @plgpu.inline_mgpu(arg_types=types, return_type=_like(total.shape))
    def start(_: Any, total: mgpu.FragmentedArray, weights: Any, x: Value) -> Any:
        return _start_group(total, weights, _transposed(x))

    return start(total, weights, x_smem)


def _start_group(total: mgpu.FragmentedArray, tall: Any, narrow: Value) -> mgpu.FragmentedArray:
    accumulator = mgpu.wgmma(mgpu.WGMMAAccumulator.from_registers(total, sync=False), tall, narrow)
    mgpu.utils.inline_ptx("wgmma.commit_group.sync.aligned;", convergent=True)
    return accumulator.value


@builder.with_twin(lambda totals: totals)
def finish_wgmma(totals: list[jax.Array]) -> list[jax.Array]:
    """Waits for every wgmma, and returns `totals` ready to be read."""
    plgpu.wgmma_wait(0)
    # Without the barrier, the compiler could read the registers before the wait.
    return jax.lax.optimization_barrier(totals)
