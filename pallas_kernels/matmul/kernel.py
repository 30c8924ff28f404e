"""A persistent, warp-specialised grouped matmul: one warpgroup loads, the others multiply."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common import Gpu, Ref, shaped
from pallas_kernels.launch import launch
from pallas_kernels.matmul.epilogue import Activation, Epilogue
from pallas_kernels.matmul.loops import loop_for
from pallas_kernels.matmul.operands import Operands
from pallas_kernels.matmul.ring import Ring, specialize
from pallas_kernels.matmul.schedule import Schedule, Tile
from pallas_kernels.matmul.split import Split
from pallas_kernels.matmul.store import Staging, Store, zero_rows_from
from pallas_kernels.matmul.tactic import Tactic
from pallas_kernels.matmul.weights import FP8_BLOCK
from pallas_kernels.rounding import E4M3, Rounding, Rows

# Turns a consumer's share of a tile, as a main loop returns it, into stores to the outputs.
type Finish = Callable[[Epilogue, Tile, list[jax.Array], Staging, Any], None]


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
    rows, columns = operands.output_shape(tactic)
    outputs = Rows(shaped((rows, columns), dtype or operands.x.dtype))
    if rounding == "mx":
        outputs = Rows(shaped((rows, columns), jnp.bfloat16))
    elif rounding == "block":
        blocks = pl.cdiv(columns, FP8_BLOCK)
        outputs = Rows(
            shaped((rows, blocks * FP8_BLOCK), E4M3), shaped((rows, blocks), jnp.float32)
        )

    def finish(
        epilogue: Epilogue, tile: Tile, products: list[jax.Array], staging: Staging, out: Rows
    ) -> None:
        results = (
            (chunk, values[0] if activation is None else activation(*values))
            for chunk, values in epilogue.chunks(tile, products)
        )
        Store(epilogue.operands, tactic, rounding, staging, out)(results)

    result: Rows = launch_matmul(operands, tactic, gpu, finish, outputs, name)
    return result


def launch_matmul(
    operands: Operands,
    tactic: Tactic,
    gpu: Gpu,
    finish: Finish,
    outputs: Any,
    name: str,
    staging: Any = None,
) -> Any:
    """`outputs` is a pytree of shapes. By default, staging buffers have the first one's dtype."""
    loop_type, columns, is_split = loop_for(operands), operands.columns, tactic.split_k > 1
    tiles = len(operands.table.expert) * pl.cdiv(columns, tactic.tile_columns)
    clusters = min(gpu.sms // tactic.cluster, pl.cdiv(tiles, tactic.multicast))

    def body(
        operands: Operands,
        outs: Any,
        *,
        staging_smem: Ref,
        barriers: Any,
        written: Ref,
        **smem: Any,
    ) -> None:
        (out, partials_gmem), consumer = outs, lax.axis_index("warpgroup")
        ring = Ring(tactic.stages, operands.copies_rows, **barriers)
        loop = loop_type(operands, tactic, ring, **smem)
        schedule = Schedule(operands.table, tactic, columns)

        def load(i: jax.Array) -> None:
            start = functools.partial(loop.load, i * loop.steps, schedule.tile(i))
            if tactic.multicast == 1:
                start(False)
            else:
                lax.cond(schedule.shares_weights(i), lambda: start(True), lambda: start(False))

        def produce() -> None:
            tiles = schedule.tile_count()
            pl.loop(0, tiles)(load)
            ring.close(tiles * loop.steps)
            if (starts_gmem := operands.group_starts) is not None:
                zero_rows_from(starts_gmem[starts_gmem.shape[0] - 1], out.values)

        def consume() -> None:
            epilogue = Epilogue(operands, tactic, consumer)

            @pl.loop(0, schedule.tile_count())
            def _(i: jax.Array) -> None:
                tile = schedule.tile(i)
                products = loop.multiply(i * loop.steps, tile, consumer)

                def store(sums: list[jax.Array]) -> None:
                    finish(epilogue, tile, sums, Staging(staging_smem, consumer), out)

                if is_split:
                    Split(tactic, consumer, partials_gmem, written).add_up(i, tile, products, store)
                else:
                    store(products)

        specialize(produce, consume, tactic)

    partials = Split.partials(tactic, len(operands.weights), clusters) if is_split else None
    results, _ = launch(
        body,
        loop_type.prepare(operands),
        name=name,
        outputs=(outputs, partials),
        blocks=clusters,
        cluster=tactic.cluster,
        dependent=tactic.dependent,
        warpgroups=tactic.consumers + 1,
        scratch={
            "staging_smem": staging or Staging.scratch(tactic, jax.tree.leaves(outputs)[0].dtype),
            "written": Split.barrier(tactic) if is_split else None,
            **loop_type.scratch(operands, tactic),
        },
        approx_math=True,
        auto_barriers=False,
    )
    return results
