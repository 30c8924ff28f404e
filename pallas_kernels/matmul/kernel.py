"""A persistent, warp-specialised grouped matmul: one warpgroup loads, the others multiply."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import Gpu, Ref
from pallas_kernels.launch import launch
from pallas_kernels.matmul.epilogue import Activation, Epilogue
from pallas_kernels.matmul.loops import loop_for
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.pipeline import Pipeline
from pallas_kernels.matmul.schedule import Schedule
from pallas_kernels.matmul.store import Store, zero_rows_from
from pallas_kernels.matmul.tactic import Tactic
from pallas_kernels.matmul.weights import FP8_BLOCK
from pallas_kernels.rounding import E4M3, Rounding, Rows

# Three warpgroups start with 168 registers a thread; the producer gives some to the consumers.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 56, 224


@functools.partial(
    jax.jit, static_argnames=("tactic", "gpu", "activation", "dtype", "rounding", "name")
)
def tiled_matmul(
    operands: Operands,
    *,
    tactic: Tactic,
    gpu: Gpu,
    activation: Activation | None = None,
    dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
    name: str = "moe_matmul",
) -> Rows:
    """Returns `activation(*(rows @ w[expert] + bias[expert] for each matrix w))` for every tile.

    K and N are multiples of 64. Dense weights have `x`'s dtype, bfloat16 or float16. The table's
    tiles have `tactic.tile_rows` rows. Padding rows of the result are undefined.

    The result has `dtype`, by default that of `x`. Or it is rounded: to "mx" if the tactic swaps,
    and to "block" if it does not and its tiles hold whole blocks.
    """
    tiles, columns = len(operands.table.expert), operands.columns
    rows = tiles * tactic.tile_rows if operands.group_starts is None else len(operands.x)
    outputs = _outputs(rows, columns, dtype or operands.x.dtype, rounding)
    loop_type = loop_for(operands.coding)

    def body(
        operands: Operands, out: Any, *, staging_smem: Ref, weights_smem: Any, **ring: Ref
    ) -> None:
        warpgroup, starts_gmem = lax.axis_index("warpgroup"), operands.group_starts
        pipeline = Pipeline(operands, tactic, **ring)
        loop = loop_type(operands, tactic, weights_smem)
        schedule = Schedule(operands.table, tactic, columns)

        def produce() -> None:
            if tactic.consumers == 2:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            pipeline.produce(schedule, loop.copies)
            if starts_gmem is not None:
                zero_rows_from(starts_gmem[starts_gmem.shape[0] - 1], out.values)

        def consume() -> None:
            if tactic.consumers == 2:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            epilogue = Epilogue(operands, tactic, activation, warpgroup)
            own_smem = None if staging_smem is None else staging_smem.at[warpgroup]
            store = Store(tactic, rounding, columns, starts_gmem, own_smem, *out)

            @pl.loop(0, schedule.tile_count())
            def _(i: jax.Array) -> None:
                tile = schedule.tile(i)
                products = loop.multiply(pipeline, i * pipeline.steps, tile, warpgroup)
                store(epilogue.results(tile, products))

            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == tactic.consumers, produce, consume)

    weights_scratch = loop_type.scratch(operands, tactic)
    weight_copies = len(operands.weights) * len(jax.tree.leaves(weights_scratch))
    result: Rows = launch(
        body,
        loop_type.prepare(operands),
        name=name,
        outputs=outputs,
        blocks=min(gpu.sms, tiles * pl.cdiv(columns, tactic.tile_columns)),
        warpgroups=tactic.consumers + 1,
        scratch={
            "staging_smem": Store.scratch(tactic, outputs.values.dtype),
            "weights_smem": weights_scratch,
            **Pipeline.scratch(operands, tactic, weight_copies),
        },
        approx_math=True,
        auto_barriers=False,
    )
    return result


def _outputs(rows: int, columns: int, dtype: DTypeLike, rounding: Rounding | None) -> Rows:
    shaped: Any = jax.ShapeDtypeStruct
    if rounding == "block":
        blocks = pl.cdiv(columns, FP8_BLOCK)
        return Rows(shaped((rows, blocks * FP8_BLOCK), E4M3), shaped((rows, blocks), jnp.float32))
    return Rows(shaped((rows, columns), jnp.bfloat16 if rounding == "mx" else dtype))
