"""A persistent, warp-specialised grouped matmul: one warpgroup loads, the others multiply."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.contract import (
    BLOCK_ROUNDINGS,
    DENSE,
    E4M3,
    FP8_BLOCK,
    WIDTH_STEP,
    Elementwise,
    Gpu,
    Operands,
    Ref,
    Rounding,
    Rows,
    shaped,
)
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.matmul.consumers import Consume, storing_at_once, storing_late
from pallas_kernels.hopper.matmul.epilogue import Epilogue
from pallas_kernels.hopper.matmul.loops import loop_for
from pallas_kernels.hopper.matmul.ring import Ring, specialize
from pallas_kernels.hopper.matmul.schedule import Tile, schedule_for
from pallas_kernels.hopper.matmul.split import Split
from pallas_kernels.hopper.matmul.store import Staging, Store, zero_rows_from
from pallas_kernels.hopper.matmul.tactic import LARGE, HopperTactic


@functools.partial(
    jax.jit, static_argnames=("tactic", "gpu", "activation", "dtype", "rounding", "name")
)
def tiled_matmul(
    operands: Operands,
    *,
    tactic: HopperTactic,
    gpu: Gpu,
    activation: Elementwise | None = None,
    dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
    name: str = "moe_matmul",
) -> Rows:
    """Returns `activation(*(rows @ w[expert] + bias[expert] for each matrix w))` for every tile.

    K and N are multiples of 64; but those of dense weights may be multiples of 8, and then act as
    if zeros filled them up to the next. Dense weights have `x`'s dtype, bfloat16 or float16. The
    table's tiles have `tactic.tile_rows` rows. Padding rows of the result are undefined.

    The result has `dtype`, by default that of `x`. Or it is rounded: to "mx" if the tactic swaps,
    and to blocks if it does not and its tiles hold whole blocks.
    """
    rows, columns = operands.output_shape(tactic.tile_rows)
    if spare := -columns % WIDTH_STEP:
        biases = jax.tree.map(lambda bias: jnp.pad(bias, ((0, 0), (0, spare))), operands.biases)
        operands, columns = operands._replace(biases=biases), columns + spare
    outputs = Rows(shaped((rows, columns), dtype or operands.x.dtype))
    if rounding == "mx":
        outputs = Rows(shaped((rows, columns), jnp.bfloat16))
    elif rounding in BLOCK_ROUNDINGS:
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

    # Large dense tiles have registers to spare. With an activation, storing late gains nothing.
    is_large = operands.coding == DENSE and tactic.form == LARGE and tactic.split_k == 1
    is_whole = operands.group_starts is None and outputs.values.dtype.itemsize == 2
    is_late = is_large and is_whole and activation is None and rounding is None
    consume = storing_late(lambda product: [product]) if is_late else storing_at_once(finish)
    result: Rows = launch_matmul(operands, tactic, gpu, consume, outputs, name)
    return result


@functools.partial(jax.jit, static_argnames=("tactic", "gpu", "activation", "to_save"))
def matmul_and_save(
    operands: Operands,
    *,
    tactic: HopperTactic,
    gpu: Gpu,
    activation: Elementwise,
    to_save: Callable[..., Any] | None = None,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """What `tiled_matmul` returns, and the activation's arguments. The tactic must not swap.

    `to_save` adjusts the arguments before they are rounded to 16 bits.
    """

    def results(*arguments: jax.Array) -> list[jax.Array]:
        return [*(arguments if to_save is None else to_save(*arguments)), activation(*arguments)]

    output = shaped(operands.output_shape(tactic.tile_rows), operands.x.dtype)
    outputs = [output] * (len(operands.weights) + 1)
    consume = storing_late(results)
    *arguments, result = launch_matmul(operands, tactic, gpu, consume, outputs, "moe_up")
    return result, tuple(arguments)


def launch_matmul(
    operands: Operands, tactic: HopperTactic, gpu: Gpu, consume: Consume, outputs: Any, name: str
) -> Any:
    """`outputs` is a pytree of shapes. Staging buffers have the first one's dtype."""
    loop_type, columns = loop_for(operands), operands.columns
    tiles = len(operands.table.expert) * pl.cdiv(columns, tactic.tile_columns)
    clusters = min(gpu.resident_clusters(tactic.split_k), tiles)

    def body(operands: Operands, outs: Any, *, barriers: Any, written: Ref, **smem: Any) -> None:
        (out, partials_gmem), consumer = outs, lax.axis_index("warpgroup")
        ring = Ring(tactic.stages, operands.copies_rows, **barriers)
        loop = loop_type(operands, tactic, ring, **smem)
        schedule = schedule_for(operands.table, tactic, columns)

        def load(tile: Tile, first_step: jax.Array) -> jax.Array:
            loop.load(first_step, tile)
            return first_step + loop.ring_steps

        def produce() -> None:
            ring.close(schedule.each_tile(load, jnp.int32(0)))
            if (starts_gmem := operands.group_starts) is not None:
                zero_rows_from(starts_gmem[starts_gmem.shape[0] - 1], out.values)

        split = Split(tactic, consumer, partials_gmem, written)
        specialize(produce, lambda: consume(schedule.each_tile, loop, split, out), tactic)

    results, _ = launch(
        body,
        loop_type.prepare(operands),
        name=name,
        outputs=(outputs, Split.partials(tactic, len(operands.weights), clusters)),
        blocks=clusters,
        cluster=tactic.split_k,
        warpgroups=tactic.consumers + 1,
        scratch={
            "written": Split.barrier(tactic),
            **loop_type.scratch(operands, tactic, jax.tree.leaves(outputs)[0].dtype),
        },
        approx_math=True,
        auto_barriers=False,
        dependent=tactic.is_dependent,
    )
    return results
