"""Instructions that only keep other instructions in order."""

from typing import Any

from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.ptx import builder


@builder.with_twin(lambda: None)
def fence_cluster() -> None:
    """Orders a warpgroup's loads and stores with a cluster barrier, where one thread arrives."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        mgpu.utils.inline_ptx("fence.acq_rel.cluster;")
        mgpu.warpgroup_barrier()

    fence()


@builder.with_twin(lambda values: values)
def not_before_here(values: Any) -> Any:
    """Keeps ptxas from starting on `values` early, which can make it run out of registers.

    Mosaic's barrier scrambles 16-bit arrays whose layout gives a thread more than two neighbours.
    """
    builder.emit("pmevent 0;")  # It only signals a profiler, but ptxas moves nothing across it.
    return lax.optimization_barrier(values)
