"""A persistent, warp-specialised grouped matmul: one warpgroup loads, the others multiply."""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import Gpu, Ref
from pallas_kernels.launch import launch
from pallas_kernels.matmul.epilogue import Activation, Epilogue, zero_rows_from
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.pipeline import Pipeline
from pallas_kernels.matmul.schedule import Schedule
from pallas_kernels.matmul.tactic import Tactic

# Three warpgroups start with 168 registers a thread; the producer gives some to the consumers.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 56, 224


@functools.partial(jax.jit, static_argnames=("tactic", "gpu", "activation", "name"))
def tiled_matmul(
    operands: Operands,
    *,
    tactic: Tactic,
    gpu: Gpu,
    activation: Activation | None = None,
    name: str = "moe_matmul",
) -> jax.Array:
    """Returns `activation(*(rows @ w[expert] + bias[expert] for each matrix w))` for every tile.

    `x` and the weights are both bfloat16 or both float16, with K and N multiples of 64. The table's
    tiles have `tactic.tile_rows` rows. Padding rows of the result are undefined.
    """
    tiles, columns = len(operands.table.expert), operands.weights[0].shape[2]
    rows = tiles * tactic.tile_rows if operands.group_starts is None else len(operands.x)

    def body(operands: Operands, out_gmem: Ref, *, staging_smem: Ref, **ring: Ref) -> None:
        warpgroup = lax.axis_index("warpgroup")
        pipeline = Pipeline(operands, tactic, **ring)
        schedule = Schedule(operands.table, tactic, columns)

        def produce() -> None:
            if tactic.consumers == 2:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            pipeline.produce(schedule)
            if operands.group_starts is not None:
                zero_rows_from(operands.group_starts[operands.weights[0].shape[0]], out_gmem)

        def consume() -> None:
            if tactic.consumers == 2:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            epilogue = Epilogue(operands, tactic, activation, warpgroup, staging_smem, out_gmem)

            @pl.loop(0, schedule.tile_count())
            def _(i: jax.Array) -> None:
                epilogue(schedule.tile(i), pipeline.multiply(i, warpgroup))

            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == tactic.consumers, produce, consume)

    dtype = operands.x.dtype
    return launch(
        body,
        operands,
        name=name,
        outputs=jax.ShapeDtypeStruct((rows, columns), dtype),
        blocks=min(gpu.sms, tiles * pl.cdiv(columns, tactic.tile_columns)),
        warpgroups=tactic.consumers + 1,
        scratch={
            "staging_smem": Epilogue.scratch(tactic, dtype),
            **Pipeline.scratch(operands, tactic),
        },
        approx_math=True,
        auto_barriers=False,
    )
